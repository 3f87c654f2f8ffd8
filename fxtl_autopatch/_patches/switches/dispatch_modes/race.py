"""The race that `fxtl-autopatch check` runs for dispatch_modes."""

import torch
from torch.utils.flop_counter import FlopCounterMode

from fxtl_autopatch._races.harness import crossed, expect, scenario
from fxtl_autopatch._races.work import expect_healthy, inside


@scenario("dispatch_modes", "for good")
def overlapping_dispatch_modes() -> None:
    # On the oldest versions any compile leaves this set, even in a single thread.
    torch.utils._python_dispatch._is_in_torch_dispatch_mode = False
    counter = inside(lambda: FlopCounterMode(display=False))
    crossed(counter, counter)
    stuck = torch.utils._python_dispatch.is_in_torch_dispatch_mode()
    expect(not stuck, "torch believes for good that a dispatch mode is active")
    expect_healthy()
