"""The race that `fxtl-autopatch check` runs for export_attributes."""

import torch

from fxtl_autopatch._races.harness import Gate, Skip, during, expect, scenario
from fxtl_autopatch._races.work import Net, X


@scenario("export_attributes", "undone")
def assignment_during_an_export() -> None:
    if torch.__version__ < "2.5":
        raise Skip("this torch does not put attributes back")
    net = Net(gate := Gate())
    net.steps = 0
    during(
        gate, lambda: torch.export.export(net, (X,), strict=False), lambda: setattr(net, "steps", 1)
    )
    expect(net.steps == 1, "an assignment to the model was undone")
