"""One thread's `set_checkpoint_early_stop` or `set_checkpoint_debug_enabled` governs the other
threads' checkpoints.

Now each holds only for the thread that has entered it, and that thread's helpers.
"""

from fxtl_autopatch._context_managers.blocks import isolate_with_generator
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target

PATCH = Patch("set_checkpoint_early_stop() applying to every thread")


@PATCH.step("torch.utils.checkpoint")
def apply(target: Target) -> None:
    isolate_with_generator(target, ["_enable_checkpoint_early_stop"], "set_checkpoint_early_stop")
    isolate_with_generator(target, ["_checkpoint_debug_enabled"], "set_checkpoint_debug_enabled")
