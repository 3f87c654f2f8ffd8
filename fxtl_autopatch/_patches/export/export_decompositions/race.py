"""The race that `fxtl-autopatch check` runs for export_decompositions."""

import sys

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from fxtl_autopatch._races import work
from fxtl_autopatch._races.harness import Gate, Work, during, expect, need, scenario, targets
from fxtl_autopatch._races.work import Net, X


def decomposing(gate: Gate) -> Work:
    """Keeps `linear` whole, and stops while it lowers `relu`."""
    need(sys.modules["torch.export.exported_program"], "_override_composite_implicit_decomp")
    program = torch.export.export(Net(), (X,), strict=False)
    return lambda: program.run_decompositions({torch.ops.aten.relu.default: work.pausing(gate)})


@scenario("export_decompositions", "was lowered to")
def make_fx_during_run_decompositions() -> None:
    def lowered() -> list[str]:
        linear = lambda x: torch.nn.functional.linear(x, x)  # noqa: E731
        return targets(make_fx(linear, tracing_mode="symbolic")(X).graph)

    gate, wanted = Gate(), lowered()
    got = during(gate, decomposing(gate), lowered)[1]
    expect(got == wanted, f"a bystander's graph was lowered to {got}")
