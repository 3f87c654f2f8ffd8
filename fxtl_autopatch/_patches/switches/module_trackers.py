"""ModuleTracker and ModTracker, on which FlopCounterMode and the memory trackers are built.

Their hooks are registered for every module of the process, so other threads' modules end up in
their figures. ModTracker also asks a shared flag whether a compiled module is running, which
overlapping calls leave set for good.
"""

from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from ..._rewrite.edits import prologue, substitute
from ..._rewrite.target import Target
from ..._state.hooks import OwnWork, inside
from ..rows import per_thread

_open: "WeakKeyDictionary[Any, list[OwnWork]]" = WeakKeyDictionary()


def _begin(tracker: Any) -> OwnWork:
    _open.setdefault(tracker, []).append(work := OwnWork())
    return work


def _end(tracker: Any) -> None:
    if _open.get(tracker):
        _open[tracker].pop().__exit__()


def _own_hooks(tracker: str, target: Target) -> None:
    hooks = "self._fw_pre_hook", "self._fw_post_hook"
    own = [substitute(hook, by="_fxtl_work.only_here(HERE)") for hook in hooks]
    target.edit(f"{tracker}.__enter__", *own, prologue("_fxtl_work = _fxtl_begin(self)"))
    target.edit(f"{tracker}.__exit__", prologue("_fxtl_end(self)"), begin=_begin, end=_end)
    target.count(inside)


module_tracker = partial(_own_hooks, "ModuleTracker")
mod_tracker = partial(_own_hooks, "ModTracker")
compiled_flag = per_thread({"_in_optimized_module": (False, (2, 11))})
