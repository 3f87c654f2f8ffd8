"""One GPU's offloaded activation is overwritten by another's, for all compiled graphs share one
pool of pinned buffers.

A buffer goes back to the pool while its GPU may still be reading it. That is safe for the next copy
on the same GPU, but another thread's GPU would overwrite it at once. Now each thread has its own
pool.
"""

from fxtl_autopatch._context_managers.blocks import isolate_with_generator
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state.slots import MutableSlot

PATCH = Patch("offloaded activations being overwritten by another GPU")


@PATCH.step("torch._functorch._activation_offloading.offload_ops", since=(2, 12))
def apply(target: Target) -> None:
    target.only_with("pinned_memory_pool", since=(2, 13))
    kinds = {"_pinned_pool": dict, "_pool_managed_ptrs": set}
    target.isolate({name: MutableSlot(kind, lambda same: same) for name, kind in kinds.items()})
    isolate_with_generator(target, ["_pool_enabled"], "pinned_memory_pool")
