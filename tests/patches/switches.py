"""Further races with scoped switches: config patches, stances, dispatch modes."""

import asyncio
import contextvars
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from multiprocessing.pool import ThreadPool
from typing import Any

import torch
from torch._dynamo import config
from torch.nn import attention
from torch.nn.utils import parametrize
from torch.utils import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from fxtl_autopatch._compiler.config_options import is_per_context
from fxtl_autopatch._patches.switches.stance.race import runs_eagerly
from fxtl_autopatch._races import work
from fxtl_autopatch._races.harness import (
    TIMEOUT,
    Gate,
    Skip,
    Worker,
    crossed,
    during,
    expect,
    need,
    same,
    scenario,
    start,
)
from fxtl_autopatch._races.work import X, inside


@scenario("config_patch", "AssertionError: (in __enter__|prior should be empty)")
def overlapping_config_patches() -> None:
    patch = config.patch(suppress_errors=True)  # one object, as when it decorates a function
    crossed(inside(lambda: patch), inside(lambda: patch))
    expect(not config.suppress_errors, "the option stuck")


@scenario("config_patch", "stuck")
def overlapping_dynamic_calls() -> None:
    crossed(partial(work.running, dynamic=True), partial(work.running, dynamic=True))
    expect(config.assume_static_by_default, "dynamic=True stuck")


@scenario("config_inheritance", "limit is 8")
def scoped_values_are_not_handed_on() -> None:
    config.cache_size_limit = 64
    with config.patch(cache_size_limit=3, verbose=True):
        config.verbose = "undone with the patch"
        limit = Worker(lambda: config.cache_size_limit).result()
        expect(limit == (64 if is_per_context() else 3), f"a new thread's limit is {limit}")
    expect(not Worker(lambda: config.verbose).result(), "an undone assignment was handed on")


def _stance(*args: Any, **kwargs: Any) -> Any:
    return need(torch.compiler, "set_stance")(*args, **kwargs)


@scenario("stance", "stuck")
def overlapping_stances() -> None:
    def stacked() -> ExitStack:
        stack = ExitStack()
        stack.enter_context(_stance("force_eager"))
        return stack

    crossed(inside(stacked), lambda gate: _stance("force_eager")(gate.stop))
    expect(not runs_eagerly(), "the stance stuck")


@scenario("(unharmed)")
def plain_set_stance_is_process_wide() -> None:
    Worker(lambda: _stance("force_eager")).result()
    expect(runs_eagerly(), "a plain call applied only to its own thread")


@scenario("stance", "stale")
def guard_skipping_stays_in_its_thread() -> None:
    gain, gate = [2], Gate()
    compiled = torch.compile(lambda t: t * gain[0], backend="eager")
    compiled(X)
    gain[0] = 5
    skipping = inside(lambda: _stance(skip_guard_eval_unsafe=True))(gate)
    expect(same(during(gate, skipping, lambda: compiled(X))[1], X * 5), "the result is stale")


@scenario("checkpoint_switches", "stayed on")
def overlapping_checkpoint_debugging() -> None:
    debugging = inside(lambda: checkpoint.set_checkpoint_debug_enabled(True))
    crossed(debugging, debugging)
    expect(checkpoint._checkpoint_debug_enabled is None, "debugging stayed on")


@scenario("dispatch_modes", "ran eagerly")
def first_call_during_dispatch_mode() -> None:
    gate = Gate()
    eager = during(gate, inside(lambda: FlopCounterMode(display=False))(gate), runs_eagerly)[1]
    expect(not eager, "a first call silently ran eagerly")


def _early_stop_is_off():
    return checkpoint._enable_checkpoint_early_stop is False


# For each kind of block: its patch, how to open it, and how a thread can tell that it sees it.
BLOCKS = {
    "stance": (lambda: _stance("force_eager"), runs_eagerly),
    "config_patch": (lambda: config.patch(suppress_errors=True), lambda: config.suppress_errors),
    "error_on_graph_break": (
        lambda: need(torch._dynamo, "error_on_graph_break")(True),
        lambda: torch._dynamo.utils._get_error_on_graph_break(),
    ),
    "checkpoint_switches": (
        lambda: checkpoint.set_checkpoint_early_stop(False),
        _early_stop_is_off,
    ),
    "parametrize_cache": (parametrize.cached, lambda: bool(parametrize._cache_enabled)),
}


def _unless_per_context(patch):
    if patch == "config_patch" and is_per_context():
        raise Skip("this torch keeps a patch to its thread by design")


def who_sees_a_block(patch, *, on_main_thread):
    _unless_per_context(patch)
    (block, sees), pool, gate = BLOCKS[patch], ThreadPoolExecutor(1), Gate()
    pool.submit(int).result(TIMEOUT)
    warm = ThreadPool(1)
    earlier = start(lambda: (gate.stop(), sees())[1], gate)

    def job():
        with block():
            gate.opened.set()
            helpers = [
                pool.submit(sees).result(TIMEOUT),
                warm.apply_async(sees).get(TIMEOUT),
                asyncio.run(asyncio.to_thread(sees)),
                Worker(lambda: Worker(sees).result()).result(),
            ]
            return helpers, earlier.result()

    helpers, old = job() if on_main_thread else Worker(job).result()
    expect(all(helpers), "a thread that works for the block did not see it")
    expect(not old, "a thread that was already running saw the block")
    expect(not pool.submit(sees).result(TIMEOUT), "the block outlasted its end")


def submitter_outranks_the_workers_starter(patch):
    _unless_per_context(patch)
    (block, sees), pool, gate = BLOCKS[patch], ThreadPoolExecutor(1), Gate()

    def start_the_worker():
        with block():
            pool.submit(int).result(TIMEOUT)
            gate.stop()

    seen = during(gate, start_the_worker, lambda: pool.submit(sees).result(TIMEOUT))[1]
    expect(not seen, "another thread's task saw the block")


def block_ends_in_another_thread(patch):
    _unless_per_context(patch)
    (block, sees), pools = BLOCKS[patch], [ThreadPoolExecutor(1), ThreadPoolExecutor(1)]

    def stream():
        with block():
            yield sees()

    generator = stream()
    expect(pools[0].submit(next, generator).result(TIMEOUT), "the block did not hold")
    pools[1].submit(next, generator, None).result(TIMEOUT)
    expect(not any([sees(), *(p.submit(sees).result(TIMEOUT) for p in pools)]), "the block stuck")


for _patch in BLOCKS:
    for _where, _main in (("main_thread", True), ("worker", False)):
        scenario(_patch, "already running saw", name=f"{_patch}_block_in_{_where}")(
            partial(who_sees_a_block, _patch, on_main_thread=_main)
        )
    scenario(_patch, "task saw", name=f"{_patch}_block_that_started_a_pool")(
        partial(submitter_outranks_the_workers_starter, _patch)
    )
    scenario("(unharmed)", name=f"{_patch}_block_ends_elsewhere")(
        partial(block_ends_in_another_thread, _patch)
    )


@scenario("config_patch", "leaked")
def torchs_own_patch_on_the_main_thread_is_private():
    def backend(graph, inputs):
        def run(*args):
            static = Worker(lambda: config.assume_static_by_default).result()
            expect(static, "dynamic=True leaked")
            return graph.forward(*args)

        return run

    torch.compile(lambda t: t + 1, backend=backend, dynamic=True)(X)


def _limit():
    return config.cache_size_limit


@scenario("config_inheritance", "running pool's")
def assignments_are_live():
    pool, default = ThreadPoolExecutor(1), _limit()

    def in_pool(read=_limit):
        return pool.submit(read).result(TIMEOUT)

    def temporarily():
        with config.patch(cache_size_limit=3), torch._dynamo.utils.disable_cache_limit():
            pass

    before = in_pool(config.get_hash)
    config.specialize_int = True
    expect(in_pool(config.get_hash) != before, "a running pool's hash of the options is stale")
    for value in (64, 65, default):
        in_pool(temporarily)  # torch's restore must not pin what it found
        config.cache_size_limit = value
        expect(in_pool() == value, f"a running pool's limit is {in_pool()}, not {value}")


@scenario("config_inheritance", "not handed on")
def workers_assignment_reaches_its_own_threads():
    def parent():
        config.cache_size_limit = 64
        return Worker(_limit).result()

    default = _limit()
    expect(Worker(parent).result() == 64, "a worker's assignment was not handed on")
    if is_per_context():
        expect((_limit(), Worker(_limit).result()) == (default, default), "it went too far")


@scenario("config_inheritance", "not handed on")
def tasks_assignment_ends_with_the_task():
    if not is_per_context():
        raise Skip("assignments are process-wide on this torch")

    def in_a_thread():
        return contextvars.Context().run(lambda: Worker(_limit).result())

    async def task():
        config.cache_size_limit = 64
        return in_a_thread()

    default = _limit()
    expect(asyncio.run(task()) == 64, "a task's assignment was not handed on")
    expect(in_a_thread() == default, "an assignment outlasted its task")


@scenario("config_inheritance", "missed a worker")
def options_changed_in_other_ways_reach_workers():
    config.reorderable_logging_functions.add(print)
    expect(
        Worker(lambda: print in config.reorderable_logging_functions).result(),
        "a change in place missed a worker",
    )
    torch.use_deterministic_algorithms(True)
    read = lambda: getattr(torch._inductor.config, "deterministic", None)  # noqa: E731
    expect(Worker(read).result() == read(), "a torch function's assignment missed a worker")


@scenario("config_inheritance", "missed a worker")
def notebook_cell_reaches_workers():
    if sys.version_info < (3, 11):
        raise Skip("tasks cannot share a context before Python 3.11")

    async def cell():
        config.cache_size_limit = 64

    async def kernel():
        await asyncio.get_running_loop().create_task(cell(), context=notebook)

    notebook = contextvars.copy_context()
    asyncio.run(kernel())
    expect(Worker(_limit).result() == 64, "a cell's assignment missed a worker")


@scenario("operator_options", "stayed set")
def overlapping_operator_environments():
    before, calling = (
        config.get_config_copy(),
        inside(torch._higher_order_ops.utils._set_compilation_env),
    )
    crossed(calling, calling)
    expect(config.get_config_copy() == before, "an option stayed set")


@scenario("sdpa_kernel", "undid the newer")
def newer_sdpa_block_outlasts_an_older():
    def second(gate):
        def hold():
            with attention.sdpa_kernel(attention.SDPBackend.FLASH_ATTENTION):
                gate.stop()
                return torch.backends.cuda.math_sdp_enabled()

        return hold

    first = inside(lambda: attention.sdpa_kernel(attention.SDPBackend.MATH))
    expect(not crossed(first, second)[1], "the older block's end undid the newer one")
    expect(torch.backends.cuda.math_sdp_enabled(), "a kernel stayed off")
