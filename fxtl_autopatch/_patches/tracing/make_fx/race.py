"""The race that `fxtl-autopatch check` runs for make_fx."""

import sys
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from fxtl_autopatch._races.bystanders import Holder
from fxtl_autopatch._races.harness import Gate, Work, crossed, expect, scenario, targets
from fxtl_autopatch._races.work import X, expect_healthy


@scenario("make_fx", "tracer was swapped")
def overlapping_make_fx() -> None:
    proxy_tensor = sys.modules[make_fx.__module__]

    def tracing(table: dict[Any, Any]) -> Holder:
        def make(gate: Gate) -> Work:
            def function(x: Any) -> Any:
                tracer = proxy_tensor._CURRENT_MAKE_FX_TRACER
                gate.stop()
                expect(proxy_tensor._CURRENT_MAKE_FX_TRACER is tracer, "the tracer was swapped")
                return x.sin()

            return lambda: make_fx(function, decomposition_table=table)(X)

        return make

    a, b = crossed(tracing({}), tracing({torch.ops.aten.sin.default: torch.cos}))
    expect(targets(a.graph) == ["aten.sin.default"], "a graph followed another's decompositions")
    expect(targets(b.graph) == ["aten.cos.default"], "a graph's decompositions were ignored")
    expect_healthy()
