"""What torch.library.get_ctx() returns inside a custom operator's fake kernel.

Shared, a kernel makes its data-dependent sizes in another trace's shape environment.
"""

from ..._rewrite.target import Target
from ..._state.slots import Slot


def apply(target: Target) -> None:
    target.isolate({"global_ctx_getter": Slot(target.get("get_none"))})
