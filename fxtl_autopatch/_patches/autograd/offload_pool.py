"""The pool of pinned buffers into which compiled graphs offload their activations.

A buffer goes back to the pool while its GPU may still be reading it. That is safe for the next
copy on the same GPU, but another thread's GPU would overwrite it at once.
"""

from ..._rewrite.target import Target
from ..._state.slots import MutableSlot
from ..switches.user_blocks import isolate_with_generator


def apply(target: Target) -> None:
    target.only_with("pinned_memory_pool", since=(2, 13))
    kinds = {"_pinned_pool": dict, "_pool_managed_ptrs": set}
    target.isolate({name: MutableSlot(kind, lambda same: same) for name, kind in kinds.items()})
    isolate_with_generator(target, ["_pool_enabled"], "pinned_memory_pool")
