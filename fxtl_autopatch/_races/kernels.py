"""What the races that choose a kernel for attention share."""

from typing import Any

from torch.nn import attention

from fxtl_autopatch._races.work import inside


def only(kernel: str) -> Any:
    return inside(lambda: attention.sdpa_kernel(getattr(attention.SDPBackend, kernel)))
