"""FlopCounterMode and the memory trackers count other threads' modules, or go blind. They are built
on ModuleTracker and ModTracker.

Their hooks are registered for every module of the process, so other threads' modules end up in
their figures. ModTracker also asks a shared flag whether a compiled module is running, which
overlapping calls leave set for good. Now a tracker follows its own thread and that thread's
helpers.
"""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from fxtl_autopatch._rewrite.common_steps import per_thread
from fxtl_autopatch._rewrite.edits import prologue, substitute
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state.blocks import Block, Switch
from fxtl_autopatch._state.company import others_may_compute

PATCH = Patch("module trackers seeing other threads, or going blind")

Hook = Callable[..., Any]
_tracking = Switch(())  # the trackers that follow this thread
_blocks: "WeakKeyDictionary[Any, list[Block]]" = WeakKeyDictionary()


def _begin(tracker: Any) -> None:
    block = _tracking.open(value=(*_tracking.get(), tracker), for_helpers=True)
    _blocks.setdefault(tracker, []).append(block)


def _end(tracker: Any) -> None:
    if _blocks.get(tracker):
        _blocks[tracker].pop().close()


def _only_for(tracker: Any, hook: Hook) -> Hook:
    def own_hook(*args: Any, **kwargs: Any) -> Any:
        return hook(*args, **kwargs) if tracker in _tracking.get() else None

    return own_hook if others_may_compute() else hook


def _own_hooks(tracker: str, target: Target) -> None:
    hooks = "self._fw_pre_hook", "self._fw_post_hook"
    own = [substitute(hook, by="_fxtl_only_for(self, HERE)") for hook in hooks]
    target.edit(f"{tracker}.__enter__", *own, prologue("_fxtl_begin(self)"), only_for=_only_for)
    target.edit(f"{tracker}.__exit__", prologue("_fxtl_end(self)"), begin=_begin, end=_end)


PATCH.step("torch.utils.module_tracker")(partial(_own_hooks, "ModuleTracker"))
PATCH.step("torch.distributed._tools.mod_tracker", since=(2, 6))(partial(_own_hooks, "ModTracker"))
PATCH.step("torch._dynamo.eval_frame")(per_thread({"_in_optimized_module": (False, (2, 11))}))
