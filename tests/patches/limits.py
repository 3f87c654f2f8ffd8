"""Races that the package does not fix. docs/limits.md has a section for each."""

import concurrent.futures
import inspect
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from math import sqrt
from queue import SimpleQueue
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from fxtl_autopatch._patches.random.generator_lock.race import LOCKED, draws_at_each_collection
from fxtl_autopatch._patches.switches.default_dtype.race import default_dtype
from fxtl_autopatch._patches.switches.dynamo_switches.race import pausing_between_graphs
from fxtl_autopatch._patches.switches.own_kernels.race import attend
from fxtl_autopatch._races import work
from fxtl_autopatch._races.harness import (
    FOREIGN_TRACER,
    NESTED,
    TIMEOUT,
    Counting,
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
from fxtl_autopatch._races.kernels import only
from fxtl_autopatch._races.ranks import module
from fxtl_autopatch._races.work import X, inside, warm

LIMIT = "(limit)"


def _server(first, answer):
    """Returns a function that asks a thread, which is nobody's helper, for `answer()`."""
    orders, answers = SimpleQueue(), SimpleQueue()

    def serve():
        answers.put(first())
        while orders.get(timeout=TIMEOUT):
            answers.put(answer())

    Worker(serve)
    answers.get(timeout=TIMEOUT)
    return lambda: (orders.put(True), answers.get(timeout=TIMEOUT))[1]


@scenario(LIMIT, "kept its own seed")
def seeded_server_expects_the_main_threads_seed():
    ask = _server(lambda: torch.manual_seed(0), lambda: torch.rand(2))
    torch.manual_seed(5)
    wanted = torch.rand(2, generator=torch.Generator().manual_seed(5))
    expect(same(ask(), wanted), "the server kept its own seed")


@scenario(LIMIT, "another dropout mask")
def checkpoint_gets_its_mask_from_a_server():
    ask = _server(int, lambda: torch.nn.functional.dropout(torch.ones(64)))
    x = torch.ones(64, requires_grad=True)
    y = checkpoint(lambda t: t * ask(), x, use_reentrant=False)
    y.sum().backward()
    expect(torch.equal(x.grad, y), "backward used another dropout mask")


@scenario(LIMIT, "oneDNN off")
def backend_flags_during_export() -> None:
    gate = Gate()
    expect(during(gate, work.export(gate), lambda: torch.backends.mkldnn.enabled)[1], "oneDNN off")


@scenario(LIMIT, "lost its seed")
def request_answers_before_its_thread_ends():
    gate = Gate()
    start(lambda: (torch.manual_seed(7), gate.stop()), gate)
    expect(Worker(torch.initial_seed).result() == 7, "the next request lost its seed")


@scenario(LIMIT, "kept its own seed")
def seeded_starter_hears_of_a_seed_by_an_event():
    torch.manual_seed(1)
    with ThreadPoolExecutor(1) as pool:
        concurrent.futures.wait([pool.submit(torch.manual_seed, 7)], TIMEOUT)
        expect(torch.initial_seed() == 7, "the starter kept its own seed")


@scenario(LIMIT, "drawn twice")
def owner_rewinds_a_running_helper():
    state, first = torch.get_rng_state(), Worker(lambda: torch.rand(2)).result()
    torch.set_rng_state(state)
    expect(not same(Worker(lambda: torch.rand(2)).result(), first), "numbers were drawn twice")


@scenario(LIMIT, f"compiled again|{NESTED}|{FOREIGN_TRACER}")
def imported_math_during_symbolic_trace() -> None:
    gate = Gate()

    def traced(x: Any) -> Any:  # defined here, so that this module's `sqrt` is wrapped
        gate.stop()
        return x

    during(gate, lambda: torch.fx.symbolic_trace(traced), warm(lambda t: t / sqrt(t.shape[-1])))


@scenario(LIMIT, "compiled again")
def warm_call_during_default_device() -> None:
    @contextmanager
    def default_device() -> Iterator[None]:
        torch.set_default_device("meta")
        yield
        torch.set_default_device(None)

    gate = Gate()
    during(gate, inside(default_device)(gate), warm())


@scenario(LIMIT, "not reused")
def isolated_call_during_compiled_call() -> None:
    if "isolate_recompiles" not in inspect.signature(torch.compile).parameters:
        raise Skip("this torch has no isolate_recompiles")
    counting = Counting()

    def isolated(gate: Gate) -> Any:
        options = {"backend": counting, "isolate_recompiles": True}
        compiled = pausing_between_graphs(gate, torch.cos, **options)
        compiled(X)
        return lambda: compiled(X)

    crossed(isolated, work.running)
    expect((len(counting.graphs), len(counting.runs)) == (2, 4), "a graph was not reused")


@scenario(LIMIT, f"compiled again|wrong result|ran eagerly|{NESTED}")
def warm_max_during_export():
    need(torch._export.non_strict_utils, "_override_builtin_ops")
    gate = Gate()
    during(gate, work.export(gate), warm(lambda t: t * max(t.shape[-1], 1)))


@scenario(LIMIT, "ran eagerly")
def warm_call_just_before_a_stance_is_entered():
    gate, set_stance = Gate(), need(torch.compiler, "set_stance")

    def make():
        stance = set_stance("force_eager")
        gate.stop()
        with stance:
            pass

    during(gate, make, warm())


@scenario(LIMIT, "another thread's dtype")
def layer_built_beside_a_dtype_scope():
    gate = Gate()
    doubles = inside(lambda: default_dtype(torch.float64))
    layer = during(gate, doubles(gate), lambda: torch.nn.Linear(2, 2))[1]
    expect(layer.weight.dtype == torch.float32, "a layer got another thread's dtype")


@scenario(LIMIT, "the model's own weights")
def functional_call_hands_its_layer_to_a_server():
    layer = torch.nn.Linear(4, 4, bias=False)
    ask = _server(int, lambda: layer(X))
    model = torch.nn.Sequential(layer)
    model.forward = ask
    result = torch.func.functional_call(model, {"0.weight": torch.zeros(4, 4)}, ())
    expect(not result.any(), "the server used the model's own weights")


@scenario(LIMIT, "No available kernel|No viable backend")
def attention_beside_another_kernel_choice():
    gate, x = Gate(), torch.ones(4, 8)  # which the flash kernel cannot take
    during(gate, only("FLASH_ATTENTION")(gate), lambda: attend(x))


@scenario(LIMIT, "Nested forward mode AD")
def overlapping_dual_levels():
    level = inside(torch.autograd.forward_ad.dual_level)
    crossed(level, level)


@scenario(LIMIT, "cannot be nested|allow_mutation_on_saved_tensors")
def overlapping_allow_mutation_blocks():
    allowing = inside(torch.autograd.graph.allow_mutation_on_saved_tensors)
    crossed(allowing, allowing)


@scenario(LIMIT, "already set by previous")
def overlapping_loads_with_a_process_group():
    from torch.distributed._shard.api import load_with_process_group

    loading = inside(lambda: load_with_process_group(object()))
    crossed(loading, loading)


@scenario(LIMIT, "stayed off")
def overlapping_opt_einsum_flags():
    from torch.backends import opt_einsum as flags

    flags.m.enabled = True  # as it is where opt_einsum is installed
    flags.m.is_available = lambda: True
    switched_off = inside(lambda: flags.flags(enabled=False))
    crossed(switched_off, switched_off)
    expect(flags.m.enabled, "opt_einsum stayed off")


@scenario(LIMIT, "another thread's compiler|FX to symbolically")
def backward_beside_compiled_autograd():
    autograd, gate, graphs = torch._dynamo.compiled_autograd, Gate(), []
    enable = getattr(autograd, "_enable", None) or autograd.enable
    x = X.clone().requires_grad_()
    compiling = inside(lambda: enable(lambda graph: graphs.append(graph) or graph))
    during(gate, compiling(gate), lambda: x.sin().sum().backward())
    expect(same(x.grad, X.cos()), "the gradient is wrong")
    expect(not graphs, "a backward went through another thread's compiler")


@scenario(LIMIT, "guaranteed_datapipes_determinism")
def datapipe_beside_guaranteed_determinism():
    from torch.utils.data import IterDataPipe, guaranteed_datapipes_determinism, non_deterministic

    gate, pipe = Gate(), non_deterministic(type("Pipe", (IterDataPipe,), {}))
    during(gate, inside(guaranteed_datapipes_determinism)(gate), pipe)


@scenario(LIMIT, "different metadata|different number")
def recompute_meets_a_newer_graph():
    if torch.__version__ < "2.6":
        raise Skip("this torch cannot compile the block for any length")

    def sliced(x, w):
        h = (x @ w).sin()
        return (h.reshape(-1)[: x.shape[0]] * h.sum(1)).cos()

    def repeated(x, w):
        return (x.repeat(2, 1) @ w).sin() * torch.arange(x.shape[0] * 2)[:, None]

    def inputs(length):
        return torch.ones(length, 4, requires_grad=True), torch.ones(4, 4, requires_grad=True)

    # Which of them saves other tensors once it is dynamic depends on the version.
    for block, backend in ((sliced, "aot_eager"), (repeated, "aot_eager_decomp_partition")):
        compiled = torch.compile(block, backend=backend)
        loss = checkpoint(compiled, *inputs(8), use_reentrant=False).sum()
        Worker(lambda compiled=compiled: compiled(*inputs(16))).result()
        loss.backward()


@scenario(LIMIT, LOCKED)
def direct_get_state_during_a_collection():
    draws_at_each_collection(torch.default_generator.get_state)


@scenario("(limit)", "KeyError")
def overlapping_loss_parallel_blocks() -> None:
    block = need(module("torch.distributed.tensor.parallel"), "loss_parallel")
    crossed(inside(block), inside(block))
