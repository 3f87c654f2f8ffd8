"""The race that `fxtl-autopatch check` runs for export_state."""

import torch

from fxtl_autopatch._races import work
from fxtl_autopatch._races.harness import crossed, expect, scenario, targets
from fxtl_autopatch._races.work import Net, X, expect_healthy


@scenario("export_state", "found a fake tensor|'NoneType' object is not iterable|empty mode stack")
def overlapping_exports() -> None:
    wanted = targets(torch.export.export(Net(), (X,), strict=False).graph)
    for program in crossed(work.export, work.export):
        expect(targets(program.graph) == wanted, "a graph came out wrong")
    expect_healthy()
