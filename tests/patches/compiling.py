"""Further races between compiles, and with what a compile saves and restores."""

import gc
import os
import random
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch._inductor.compile_fx import compile_fx
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.utils.checkpoint import checkpoint

from fxtl_autopatch._patches.compiling.global_settings.race import setting_survives
from fxtl_autopatch._patches.compiling.parallel_compiles.race import building_slowly
from fxtl_autopatch._patches.random.random_state.race import draws_do_not_repeat
from fxtl_autopatch._races import work
from fxtl_autopatch._races.harness import (
    METRICS,
    TIMEOUT,
    Counting,
    Enough,
    Gate,
    Skip,
    Work,
    Worker,
    during,
    expect,
    same,
    scenario,
    start,
)
from fxtl_autopatch._races.work import X, expect_healthy


@scenario("metrics_context", METRICS)
def first_backward_during_compile() -> None:
    x, gate = X.clone().requires_grad_(), Gate()
    loss = torch.compile(lambda t: t.cos().sum(), backend="aot_eager")(x)
    during(gate, work.backend(gate), loss.backward, may_wait=True)
    expect(torch.allclose(x.grad, -X.sin()), "the gradient is wrong")
    expect_healthy()


@scenario("(unharmed)")
def warm_backward_during_compile() -> None:
    compiled, gate = torch.compile(lambda t: t.cos().sum(), backend="aot_eager"), Gate()

    def step() -> None:
        compiled(X.clone().requires_grad_()).backward()

    step()
    during(gate, work.backend(gate), step)


@scenario("(unharmed)")
def waiting_thread_keeps_its_own_backend_and_mode() -> None:
    def function(t: Any) -> Any:
        return t.sin()

    gate, x = Gate(), X.clone().requires_grad_()
    first, second = Counting(gate), Counting()
    compiled = torch.compile(function, backend=first)
    workers = [
        start(lambda: compiled(x), gate),
        start(lambda: torch.compile(function, backend=second)(x)),
        start(torch.no_grad()(lambda: compiled(x))),
    ]
    gate.opened.set()
    modes = [worker.result().requires_grad for worker in workers]
    expect(modes == [True, True, False], "a thread ran a graph for another grad mode")
    expect((len(first.runs), len(second.runs)) == (2, 1), "a thread ran another backend's graph")


@scenario("code_generation", "Recompilation required|in _lazy_forward")
def subgraph_is_marked_during_its_first_run() -> None:
    gate, module = Gate(), _LazyGraphModule({}, torch.fx.symbolic_trace(lambda t: t + 1).graph)
    generate = module.real_recompile
    module.real_recompile = lambda: (generate(), gate.stop())
    expect(same(during(gate, lambda: module(X), module.recompile)[0], X + 1), "a wrong result")


for _patch, _kind, _holder in (
    ("random_state", "torch", work.aot_trace),
    ("random_state", "torch", work.export),
    ("random_state", "python", work.backend),
    ("random_state", "python", work.aot_trace),
    ("(unharmed)", "python", work.export),  # which leaves Python's generator alone on stock too
):
    _draw = random.random if _kind == "python" else lambda: torch.rand(4).tolist()
    _fault = "drawn twice" * (_patch != "(unharmed)")
    scenario(_patch, _fault, name=f"{_kind}_draws_during_{_holder.__name__}")(
        partial(draws_do_not_repeat, _draw, _holder)
    )


@scenario("random_state", "seed was lost")
def seed_survives_compile() -> None:
    def seed() -> None:
        torch.manual_seed(7)
        random.seed(7)

    seed()
    gate, wanted = Gate(), (torch.rand(1).item(), random.random())
    during(gate, work.backend(gate), seed)
    expect((torch.rand(1).item(), random.random()) == wanted, "the seed was lost")


@scenario("random_state", "another dropout mask")
def compile_ends_inside_checkpoint() -> None:
    gate = Gate()
    compiling = start(work.backend(gate), gate)

    def layer(t: Any) -> Any:
        gate.opened.set()
        compiling.result()
        return torch.nn.functional.dropout(t, 0.5)

    torch.rand(4)
    x = torch.ones(1000, requires_grad=True)
    y = checkpoint(layer, x, use_reentrant=False)
    y.sum().backward()
    expect(torch.equal(x.grad, y), "backward used another dropout mask than forward")


@scenario("random_state", "did nothing")
def cuda_generator_can_be_set_during_compile() -> None:
    gate = Gate()

    def stop_if_replaced(x: Any) -> Any:
        if torch.cuda.set_rng_state is not real:
            gate.stop()
        return x.sin()

    def real(state: object) -> object:  # no GPU is needed to see whether the call arrives
        return state

    torch.cuda.set_rng_state = real
    inner = torch.compiler.allow_in_graph(stop_if_replaced)
    compiled = torch.compile(lambda t: inner(t), backend="aot_eager")
    got = during(gate, lambda: compiled(X), lambda: torch.cuda.set_rng_state("state"))[1]
    expect(got == "state", "torch.cuda.set_rng_state did nothing")


_SETTINGS: dict[str, tuple[Work, Work]] = {
    "default_dtype": (
        lambda: torch.set_default_dtype(torch.float64),
        lambda: torch.get_default_dtype() == torch.float64,
    ),
    "determinism": (
        lambda: torch.use_deterministic_algorithms(True),
        torch.are_deterministic_algorithms_enabled,
    ),
    "warnings_filter": (
        lambda: warnings.simplefilter("error", BytesWarning),
        lambda: ("error", None, BytesWarning, None, 0) in warnings.filters,
    ),
}


for _name, _setting in _SETTINGS.items():
    scenario(
        "global_settings", "was undone|state changed while", name=f"{_name}_set_during_compile"
    )(partial(setting_survives, work.aot_trace, *_setting))


@scenario("global_settings", "old default dtype|default_dtype state changed")
def graph_follows_a_setting_changed_in_mid_compile() -> None:
    gate = Gate()
    compiled = torch.compile(lambda t: (t + 1, torch.get_default_dtype()), backend=Counting(gate))
    during(gate, lambda: compiled(X), lambda: torch.set_default_dtype(torch.float64))
    expect(compiled(X)[1] == torch.float64, "the graph has the old default dtype in it")


@scenario("random_state", "drawn twice")
def python_draws_during_a_compile_that_calls_random():
    def holder(gate):
        return lambda: torch.compile(lambda t: t * random.random(), backend=Counting(gate))(X)

    gate = Gate()
    random.seed(0)
    first, second = during(gate, holder(gate), random.random)
    repeated = torch.allclose(first, X * second) or random.random() == second
    expect(not repeated, "the same numbers were drawn twice")


@scenario("(alone)")
def python_state_is_set_after_a_skipped_frame_beside_a_backend():
    if torch.__version__ < "2.12":
        raise Skip("this torch does not rewind Python's generator from C++")

    def offers_a_frame():
        return random.Random(0).triangular()  # which Dynamo turns down without taking its lock

    def call_then_repeat():
        compiled()
        gate.opened.set()
        compiling.result()
        state, first = random.getstate(), random.random()
        random.setstate(state)
        return random.random() == first

    gate, compiled = Gate(), torch.compile(offers_a_frame, backend="eager")
    torch._dynamo.eval_frame.skip_code(offers_a_frame.__code__)
    compiling = start(work.backend(gate), gate)
    return Worker(call_then_repeat).result()


@scenario("duplicate_compiles", "compiles for one shape")
def cold_start_leaves_no_entry_that_runs_python():
    gate = Gate()
    counting = Counting(gate)

    def function(t):
        return t.sin()

    compiled = torch.compile(function, backend=counting, dynamic=False)
    workers = [start(lambda: compiled(X)) for _ in range(40)]
    gate.opened.set()
    expect(all(same(worker.result(), X.sin()) for worker in workers), "a result is wrong")
    expect(len(counting.graphs) == 1, f"{len(counting.graphs)} compiles for one shape")
    called = []
    threading.setprofile(lambda frame, *_: called.append(frame.f_code.co_filename))
    Worker(lambda: compiled(X)).result()
    expect("cache_entries" not in str(called), "a warm call ran a guard of this package's")
    torch.compiler.reset()
    compiled(X)
    expect(len(counting.graphs) == 2, "a graph outlived a reset")


def _stop_lowering(graph):
    raise Enough


def _lower(first_pass=_stop_lowering):
    graph = torch.fx.symbolic_trace(lambda x: (x @ x.T,))
    try:
        compile_fx(graph, [X], config_patches={"pre_grad_custom_pass": first_pass})
    except Enough:
        return True


@scenario("(unharmed)")
def backend_waits_for_a_helper_that_runs_inductor():
    def backend(graph, inputs):
        helper = Worker(_lower)
        expect(helper.result() and not helper.waited, "the helper had to wait")
        return graph.forward

    torch.compile(lambda t: t + 1, backend=backend)(X)


@scenario("(unharmed)")
def pass_waits_for_a_helper_that_runs_inductor():
    def first_pass(graph):
        with ThreadPoolExecutor(1) as pool:
            expect(pool.submit(_lower).result(TIMEOUT), "the helper did not finish")
        raise Enough

    expect(_lower(first_pass), "the lowering did not finish")


@scenario("lazy_backward", METRICS)
def backend_waits_for_a_first_backward():
    loss = torch.compile(lambda t: t.cos().sum(), backend="aot_eager")(X.clone().requires_grad_())

    def backend(graph, inputs):
        helper = Worker(loss.backward)
        helper.result()
        expect(not helper.waited, "the backward had to wait")
        return graph.forward

    torch.compile(lambda t: t + 1, backend=backend)(X)


@scenario("(unharmed)")
def invalidated_graph_is_not_reused():
    """A new class often gets the address of one that was just freed, and guards go by address."""
    counting = Counting()
    compiled = torch.compile(lambda t, kind: t * kind.gain(), backend=counting)
    for gain in range(2, 7):
        kind = type("Kind", (), {"gain": staticmethod(eval(f"lambda: {gain}"))})
        expect(same(compiled(X, kind), X * gain), "a stale graph ran")
        del kind
        gc.collect()


@scenario("global_settings", "was undone")
def both_threads_set_determinism():
    def backend(graph, inputs):
        gate.stop()
        torch.use_deterministic_algorithms(True)
        return graph.forward

    gate, compiled = Gate(), torch.compile(lambda t: t + 1, backend=backend)
    during(gate, lambda: compiled(X), partial(torch.set_deterministic_debug_mode, "warn"))
    expect(torch.get_deterministic_debug_mode() == 1, "the other thread's setting was undone")


@scenario("(unharmed)")
def failed_build_raises_in_the_call_that_compiled():
    def fail():
        raise OSError("the compiler is missing")

    gate = Gate()
    first = start(building_slowly(gate, fail), gate)
    second = start(work.first_call)
    if not os.environ.get("FXTL_DISABLE"):
        second.result()
    gate.opened.set()
    first.join(TIMEOUT), second.result()
    expect(isinstance(first.error, torch._dynamo.exc.BackendCompilerFailed), repr(first.error))
    expect("the compiler is missing" in str(first.error), "the error does not name its cause")


@scenario("(unharmed)")
def failed_build_under_suppress_errors_runs_eagerly():
    gate, torch._dynamo.config.suppress_errors = Gate(), True
    building = building_slowly(gate, lambda: 1 / 0)
    first = start(torch._dynamo.config.patch(suppress_errors=True)(building), gate)
    second = start(work.first_call)
    gate.opened.set()
    second.result()
    expect(same(first.result(), X.cos()), "the call did not fall back to eager")
