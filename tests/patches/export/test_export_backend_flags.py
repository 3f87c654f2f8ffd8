"""The races of export_backend_flags, its checks for harm and its known limits."""

import torch

from fxtl_autopatch._races import work
from fxtl_autopatch._races.harness import Gate, during, expect
from patches.scenarios import Scenarios

scenarios = Scenarios("export_backend_flags")


@scenarios.limit("oneDNN off")
def backend_flags_during_export() -> None:
    gate = Gate()
    expect(during(gate, work.export(gate), lambda: torch.backends.mkldnn.enabled)[1], "oneDNN off")
