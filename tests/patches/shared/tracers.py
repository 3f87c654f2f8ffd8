"""Work that stops inside a trace, and the faults that it gives other threads on stock."""

from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch.fx.experimental.proxy_tensor import make_fx

from fxtl_autopatch._races import work
from fxtl_autopatch._races.harness import FOREIGN_TRACER, NESTED, Gate, Work
from fxtl_autopatch._races.work import X, boxed, pausing

LOST_PATCHER = "CURRENT_PATCHER is None|AssertionError: in _new_patcher"


def make_fx_trace(gate: Gate) -> Work:
    return lambda: make_fx(lambda x: pausing(gate)(x))(X)


def backward_compile(gate: Gate) -> Work:
    def retracing(graph: Any, inputs: list[Any]) -> Any:
        def run(*args: Any) -> Any:
            gate.stop()
            return graph.forward(*args)

        return boxed(make_fx(run)(*inputs), inputs)

    compiler = aot_autograd(fw_compiler=boxed, bw_compiler=retracing)
    loss = torch.compile(lambda t: t.sin().sum(), backend=compiler)(X.clone().requires_grad_())
    return loss.backward


CRASHES = f"{NESTED}|{FOREIGN_TRACER}|ran eagerly|compiled again"


TRACES = work.symbolic_trace, make_fx_trace, work.aot_trace, backward_compile, work.export


def error_of(function):
    try:
        function()
    except Exception as error:
        return type(error).__name__, str(error)
    return "no error"


def in_a_trace(probe):
    seen = []
    torch.fx.symbolic_trace(lambda x: (seen.append(probe()), x)[1])
    return seen[0]
