"""The things that scenarios have their threads do."""

import builtins
import math
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from functorch.compile import make_boxed_func
from torch import nn

from .harness import Counting, Gate, Work, Worker, expect, same

X = torch.ones(2, 4)


class Net(nn.Module):  # type: ignore[misc]
    def __init__(self, gate: Gate | None = None) -> None:
        super().__init__()
        self.linear, self.drop = nn.Linear(4, 4), nn.Dropout(0.0)
        self.pause = gate.stop if gate else None

    def forward(self, x: Any) -> Any:
        x = self.linear(x)
        if self.pause is not None:
            self.pause()
        return self.drop(x).relu()


def pausing(gate: Gate, function: Callable[..., Any] = torch.sin) -> Callable[..., Any]:
    def paused(x: Any, *rest: Any) -> Any:
        gate.stop()
        return function(x, *rest)

    return paused


def boxed(graph: Any, inputs: object) -> Any:
    return make_boxed_func(graph.forward)


# Work that stops at a gate somewhere inside PyTorch.


def symbolic_trace(gate: Gate) -> Work:
    net = Net(gate)
    return lambda: torch.fx.symbolic_trace(net)


def export(gate: Gate) -> Work:
    net = Net(gate)
    return lambda: torch.export.export(net, (X,), strict=False)


def backend(gate: Gate) -> Work:
    return lambda: torch.compile(lambda t: t.sin() + 1, backend=Counting(gate))(X)


def aot_trace(gate: Gate) -> Work:
    def stop_if_recording(x: Any) -> Any:
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY):
            gate.stop()
        return x.sin()

    inner = torch.compiler.allow_in_graph(stop_if_recording)
    x = X.clone().requires_grad_()
    return lambda: torch.compile(lambda t: inner(t) + 1, backend="aot_eager")(x)


def inside(context: Callable[[], AbstractContextManager[object]]) -> Callable[[Gate], Work]:
    def make(gate: Gate) -> Work:
        def work() -> None:
            with context():
                gate.stop()

        return work

    return make


def running(gate: Gate, **options: Any) -> Work:
    """A warm compiled call that stops while its graph runs."""
    gate.armed = False
    compiled = torch.compile(
        lambda t: t + 1, backend=lambda graph, inputs: pausing(gate, graph.forward), **options
    )
    compiled(X)
    gate.armed = True
    return lambda: compiled(X)


# Work that checks itself.


def warm(function: Any = None) -> Work:
    """A compiled call that must run its graph, without a recompile."""
    counting = Counting()
    compiled = torch.compile(function or (lambda t: t * 2 + 1), backend=counting)
    wanted = compiled(X)
    graphs = len(counting.graphs)

    def work() -> None:
        counting.runs.clear()
        expect(same(compiled(X), wanted), "a compiled call gave a wrong result")
        expect(len(counting.runs) == graphs, "a compiled call silently ran eagerly")
        expect(len(counting.graphs) == graphs, "a warm function was compiled again")

    return work


def first_call() -> None:
    counting = Counting()
    net = Net()
    compiled = torch.compile(net, backend=counting, fullgraph=True)
    expect(same(compiled(X), net(X)), "a first call gave a wrong result")
    expect(counting.runs, "a first call silently ran eagerly")


def process_state() -> dict[str, object]:
    return {
        "nn.Module.__call__": (nn.Module.__call__, nn.Module.__call__.__code__),
        "nn.Module.__getattr__": (nn.Module.__getattr__, nn.Module.__getattr__.__code__),
        "math": list(vars(math).items()),
        "builtins": (max, min, {type(key) for key in vars(builtins)}),
        "oneDNN": torch.backends.mkldnn.enabled,
        "cuDNN": torch.backends.cudnn.enabled,
        "anomaly detection": torch.is_anomaly_enabled(),
        "the anomaly warning's filter": "Anomaly" in str(warnings.filters),
        "torch.cuda.set_rng_state": torch.cuda.set_rng_state,
        "is_compiling()": torch.compiler.is_compiling(),
    }


_PRISTINE = process_state()


def expect_healthy() -> None:
    changed = [name for name, value in process_state().items() if value != _PRISTINE[name]]
    expect(not changed, f"left changed: {', '.join(changed)}")
    Worker(first_call).result()
