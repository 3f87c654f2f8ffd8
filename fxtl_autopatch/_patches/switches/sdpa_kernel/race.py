"""The race that `fxtl-autopatch check` runs for sdpa_kernel."""

import torch
from torch.nn import attention

from fxtl_autopatch._races.harness import crossed, expect, scenario
from fxtl_autopatch._races.work import inside


@scenario("sdpa_kernel", "stayed off")
def overlapping_sdpa_kernels() -> None:
    math_only = inside(lambda: attention.sdpa_kernel(attention.SDPBackend.MATH))
    crossed(math_only, math_only)
    expect(torch.backends.cuda.flash_sdp_enabled(), "flash attention stayed off")
