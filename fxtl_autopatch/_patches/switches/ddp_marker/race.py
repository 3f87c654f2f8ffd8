"""The race that `fxtl-autopatch check` runs for ddp_marker."""

import torch

from fxtl_autopatch._races.harness import Gate, during, expect, scenario
from fxtl_autopatch._races.work import inside


@scenario("ddp_marker", "inside DDP")
def compile_during_ddp_forward() -> None:
    kind, gate = torch.nn.parallel.DistributedDataParallel, Gate()
    forward = inside(kind.__new__(kind)._inside_ddp_forward)(gate)  # it needs no process group
    seen = during(gate, forward, kind._get_active_ddp_module)[1]
    expect(seen is None, "a bystander was taken to be inside DDP")
