"""The switches behind `with set_checkpoint_early_stop(...)` and `set_checkpoint_debug_enabled`.

Shared, they decide how much of another thread's forward is run again, and they can stick.
"""

from .._target import Target
from .._threads import Slot


def apply(target: Target) -> None:
    target.only_with("early_stop")
    names = ["_enable_checkpoint_early_stop", *filter(target.has, ["_checkpoint_debug_enabled"])]
    target.isolate({name: Slot(target.get(name)) for name in names})
