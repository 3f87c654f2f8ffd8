"""Races that the package does not fix. docs/limits.md has a section for each."""

import inspect
import random
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from math import sqrt
from queue import SimpleQueue
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from fxtl_autopatch._races import work
from fxtl_autopatch._races.collecting import LOCKED, draws_at_each_collection
from fxtl_autopatch._races.harness import (
    FOREIGN_TRACER,
    NESTED,
    TIMEOUT,
    Counting,
    Enough,
    Gate,
    Skip,
    Worker,
    crossed,
    during,
    expect,
    need,
    same,
    scenario,
)
from fxtl_autopatch._races.switches import two_graphs
from fxtl_autopatch._races.work import Net, X, inside, warm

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


@scenario(LIMIT, "it is on")
def anomaly_detection_during_compile() -> None:
    gate = Gate()
    expect(not during(gate, work.aot_trace(gate), torch.is_anomaly_enabled)[1], "it is on")


@scenario(LIMIT, "fake parameter")
def shared_model_during_export() -> None:
    gate = Gate()
    net = Net(gate)
    weight = net.linear.weight
    exporting = lambda: torch.export.export(net, (X,), strict=False)  # noqa: E731
    expect(during(gate, exporting, lambda: net.linear.weight)[1] is weight, "a fake parameter")


@scenario(LIMIT, "a draw was repeated")
def python_draw_during_a_failed_compile() -> None:
    gate = Gate()

    def backend(graph: Any, inputs: Any) -> None:
        gate.stop()
        raise Enough

    def compiling() -> None:
        with suppress(Enough):
            torch.compile(lambda t: t + 1, backend=backend)(X)

    expect(during(gate, compiling, random.random)[1] != random.random(), "a draw was repeated")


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


def _pausing_between_graphs(gate: Gate, after: Any, **options: Any) -> Any:
    pause = torch.compiler.disable(gate.stop)

    def function(t: Any) -> Any:
        t = t.sin()
        pause()
        return after(t)

    return torch.compile(function, **options)


@scenario(LIMIT, "stale")
def guard_skipping_during_a_call() -> None:
    set_stance, gain = need(torch.compiler, "set_stance"), [2]

    def scaling(gate: Gate) -> Any:
        compiled = _pausing_between_graphs(gate, lambda t: t * gain[0], backend="eager")
        compiled(X)
        gain[0] = 5
        return lambda: compiled(X)

    def skipping(gate: Gate) -> Any:
        call = work.running(gate)

        def run() -> None:
            with set_stance(skip_guard_eval_unsafe=True):
                call()

        return run

    expect(same(crossed(scaling, skipping)[0], X.sin() * 5), "the result is stale")


@scenario(LIMIT, "ran eagerly")
def graph_break_during_fullgraph_call() -> None:
    gate = Gate()
    during(gate, work.running(gate, fullgraph=True), warm(two_graphs))


@scenario(LIMIT, "not reused")
def isolated_call_during_compiled_call() -> None:
    if "isolate_recompiles" not in inspect.signature(torch.compile).parameters:
        raise Skip("this torch has no isolate_recompiles")
    counting = Counting()

    def isolated(gate: Gate) -> Any:
        options = {"backend": counting, "isolate_recompiles": True}
        compiled = _pausing_between_graphs(gate, torch.cos, **options)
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
def overlapping_default_dtypes():
    @contextmanager
    def doubles():
        torch.set_default_dtype(torch.float64)
        yield
        torch.set_default_dtype(torch.float32)

    gate = Gate()
    layer = during(gate, inside(doubles)(gate), lambda: torch.nn.Linear(2, 2))[1]
    expect(layer.weight.dtype == torch.float32, "a layer got another thread's dtype")


@scenario(LIMIT, "stayed off")
def overlapping_backend_flags():
    switched_off = inside(lambda: torch.backends.cudnn.flags(enabled=False))
    crossed(switched_off, switched_off)
    expect(torch.backends.cudnn.enabled, "cuDNN stayed off")


@scenario(LIMIT, "cached cast")
def evaluation_beside_training_under_autocast():
    layer, gate = torch.nn.Linear(4, 4), Gate()

    def evaluate():
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
            layer(X)
            gate.stop()

    def train():
        with torch.autocast("cpu", torch.bfloat16):
            return layer(X).requires_grad

    expect(during(gate, evaluate, train)[1], "another thread's cached cast was used")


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
