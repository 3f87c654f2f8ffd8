"""The race that `fxtl-autopatch check` runs for backend_flags."""

import torch

from fxtl_autopatch._races.harness import crossed, expect, scenario
from fxtl_autopatch._races.work import inside


@scenario("backend_flags", "stayed off")
def overlapping_backend_flags() -> None:
    switched_off = inside(lambda: torch.backends.cudnn.flags(enabled=False))
    crossed(switched_off, switched_off)
    expect(torch.backends.cudnn.enabled, "cuDNN stayed off")
