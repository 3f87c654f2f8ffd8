"""A thread that has waited for another's compile would compile the same frame again, since Dynamo's
frame callback has no way to use what is in the cache by then. This gives it one.

The callback can make a frame run compiled code only by returning a new cache entry, and entries
cannot be removed. So to run an existing graph it returns a one-shot entry: the same code, under a
guard that never passes. Those are kept from Dynamo's sight, so that they count against no limit.
"""

import dataclasses
import sys
import weakref
from collections.abc import Callable
from itertools import pairwise
from operator import attrgetter
from types import CodeType, SimpleNamespace
from typing import Any

import torch

from .._state.threads import owner

_FIELDS = ("code", "compile_id", "backend", "trace_annotation", "check_fn", "guard_manager")

_FEW_MISSES = 16  # more than a compile that ends during other threads' look-ups causes
_stopped_reordering: list[Callable[[bool], None]] = []  # torch's switch, once it has been used
# The thread and code of each frame in the callback. C++ has a bare pointer to that code's cache.
in_callback: dict[object, tuple[int, CodeType]] = {}
# Every compile whose cache is still there.
compiles: "weakref.WeakValueDictionary[int, Compile]" = weakref.WeakValueDictionary()


def _manager_field(holder: Any) -> str:
    return "guard_manager" if hasattr(holder, "guard_manager") else "check_fn"


def is_one_shot(entry: Any) -> bool:
    return hasattr(getattr(entry, _manager_field(entry)), "_fxtl_one_shot")


def real_entries(code: CodeType) -> list[Any]:
    """Copies of the entries, linked as Dynamo expects. Another thread may free an original."""
    entries = torch._C._dynamo.eval_frame._debug_get_cache_entry_list(code)
    if not entries:
        return []
    fields = [field for field in _FIELDS if hasattr(type(entries[0]), field)]
    rows = list(map(attrgetter(*fields), entries))  # no bytecode runs, so no other thread does
    copies = [SimpleNamespace(**dict(zip(fields, row, strict=True)), next=None) for row in rows]
    copies = [copy for copy in copies if not is_one_shot(copy)]
    for copy, following in pairwise(copies):
        copy.next = following
    return copies


def region() -> int:
    """The part of a code's cache that the running call uses, under `isolate_recompiles`."""
    api = torch._C._dynamo.eval_frame
    return int(getattr(api, "get_eval_frame_isolate_recompiles_id", lambda: -1)())


def mark_invalid(holder: Any) -> None:
    """An object that the guards know by its id has been freed, so they may pass wrongly."""
    manager: Any = getattr(holder, _manager_field(holder), None)
    if hasattr(manager, "root"):
        manager._fxtl_invalid = True


class Compile:
    """The result of compiling a frame. It keeps neither the code nor its guards alive."""

    def __init__(self, result: Any, frame_code: CodeType, backend: object, region: int) -> None:
        guarded = getattr(result, "guarded_code", result)  # older versions return it bare
        self.frame_code, self.region, self.misses = weakref.ref(frame_code), region, 0
        self.thread = weakref.ref(thread) if (thread := owner()) is not None else lambda: None
        self._field = _manager_field(guarded)
        self._manager = weakref.ref(getattr(guarded, self._field))
        self._code = weakref.ref(guarded.code)
        self._guarded = dataclasses.replace(guarded, **{"code": None, self._field: None})
        self._result = result is not guarded and dataclasses.replace(result, guarded_code=None)
        try:
            self._backend: Any = weakref.ref(backend)
        except TypeError:
            self._backend = lambda: backend

    def is_gone(self) -> bool:
        manager = self._manager()
        return manager is None or hasattr(manager, "_fxtl_invalid")

    def serves(self, frame_locals: dict[str, Any], backend: object, region: int) -> bool:
        own = self._backend()
        same_backend = own is backend or (type(own) is type(backend) and own == backend)
        return self.region in (region, -1) and same_backend and self._passes(frame_locals)

    def _passes(self, frame_locals: dict[str, Any]) -> bool:
        if (manager := self._manager()) is None or self.is_gone():
            return False
        return bool(getattr(manager, "check", manager)(frame_locals))

    def one_shot(self, *, missed: bool = False) -> Any:
        """What the callback returns in order to run this code once, or None if it is gone.

        `missed` says that the code was in the cache, and the look-up passed it by."""
        if (code := self._code()) is None:
            return None
        self.misses += missed
        lasting = missed and self.misses > _FEW_MISSES and not _stop_reordering()
        manager = _hidden_manager(self._passes if lasting else None)
        guarded = dataclasses.replace(self._guarded, **{"code": code, self._field: manager})
        return dataclasses.replace(self._result, guarded_code=guarded) if self._result else guarded


def _stop_reordering() -> bool:
    """A hit moves its entry to the front, past other threads' look-ups, which then miss. Where
    that cannot be turned off, a second entry for the same code makes such misses all but end."""
    switch = getattr(torch._C._dynamo.eval_frame, "_set_lru_cache", None)
    if switch and not _stopped_reordering:
        switch(False)
        _stopped_reordering.append(switch)
    return bool(switch)


def reorder_again() -> None:
    while _stopped_reordering:
        _stopped_reordering.pop()(True)


def add_guard(manager: Any, passes: Callable[[Any], bool], reason: str) -> None:
    try:
        manager.root.add_lambda_guard(passes, [reason])
    except TypeError:  # newer versions also take the user's stack
        manager.root.add_lambda_guard(passes, [reason], None)


def _hidden_manager(passes: Callable[[Any], bool] | None) -> Any:
    guards: Any = sys.modules["torch._dynamo.guards"]
    manager = (getattr(guards, "GuardManagerWrapper", None) or guards.GuardManager)()
    manager._fxtl_one_shot = True
    reason = "a one-shot entry from fxtl_autopatch"
    if passes is not None:
        add_guard(manager, passes, reason)
    elif hasattr(guards, "DeletedGuardManagerWrapper"):
        manager.root = None  # as in an invalidated entry, which a look-up passes at no cost
    else:
        manager.root.add_equals_match_guard(0, [reason])  # which fails without running Python
    return manager
