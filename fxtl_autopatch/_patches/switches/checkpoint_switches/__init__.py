"""One thread's `set_checkpoint_early_stop` or `set_checkpoint_debug_enabled` governs the other
threads' checkpoints.

Now each is a block, which only its thread and that thread's helpers see.
"""

from fxtl_autopatch._steps.patch import Patch
from fxtl_autopatch._steps.rows import block_of_generators

PATCH = Patch("set_checkpoint_early_stop() applying to every thread")

PATCH.step("torch.utils.checkpoint")(
    block_of_generators(
        set_checkpoint_early_stop="_enable_checkpoint_early_stop",
        set_checkpoint_debug_enabled="_checkpoint_debug_enabled",
    )
)
