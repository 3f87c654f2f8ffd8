"""The switches behind `with set_checkpoint_early_stop(...)` and `set_checkpoint_debug_enabled`.

Shared, they decide how much of another thread's forward is run again, and they can stick.
"""

from ..._rewrite.target import Target
from .user_blocks import isolate_with_generator


def apply(target: Target) -> None:
    isolate_with_generator(target, ["_enable_checkpoint_early_stop"], "set_checkpoint_early_stop")
    isolate_with_generator(target, ["_checkpoint_debug_enabled"], "set_checkpoint_debug_enabled")
