"""Runs an existing graph from Dynamo's frame callback.

The callback can make a frame run compiled code only by returning a new cache entry, and entries
cannot be removed. So it returns a stand-in: the same code, under a guard that defers to the real
entry's. Stand-ins are kept from Dynamo's sight, so that they count against no limit.
"""

import sys
import weakref
from types import CodeType
from typing import Any

import torch

from .._errors import Unfamiliar


def manager_field(guarded_code: Any) -> str:
    for name in ("guard_manager", "check_fn"):
        if name in guarded_code.__dataclass_fields__:
            return name
    raise Unfamiliar("GuardedCode has no guard manager")


def manager_of(entry: Any) -> Any:
    return entry.guard_manager if hasattr(entry, "guard_manager") else entry.check_fn


def passes(manager: Any, frame_locals: dict[str, Any]) -> bool:
    return bool(getattr(manager, "check", manager)(frame_locals))


def is_stand_in(entry: Any) -> bool:
    return hasattr(manager_of(entry), "_fxtl_stands_in")


def all_entries(code: CodeType) -> list[Any]:
    return torch._C._dynamo.eval_frame._debug_get_cache_entry_list(code)  # type: ignore[no-any-return]


def real_entries(code: CodeType) -> list[Any]:
    return [entry for entry in all_entries(code) if not is_stand_in(entry)]


def stand_in(real: Any, code: CodeType) -> Any:
    """A guard manager that passes only where the look-up has gone by the real one, wrongly."""
    guards: Any = sys.modules["torch._dynamo.guards"]
    manager = (getattr(guards, "GuardManagerWrapper", None) or guards.GuardManager)()
    manager._fxtl_stands_in = True
    own_ref, real_ref, code_ref = weakref.ref(manager), weakref.ref(real), weakref.ref(code)

    def check(frame_locals: dict[str, Any]) -> bool:
        # Declining while the real entry is still to come lets that one move ahead of us, so warm
        # calls stop coming here. Passing from behind it keeps a second miss from adding another
        # entry. An invalidated real entry is not in the list at all.
        frame_code = code_ref()
        for other in map(manager_of, all_entries(frame_code) if frame_code else ()):
            if other is own_ref():
                break
            if other is real_ref():
                return passes(other, frame_locals)
        return False

    description = ["a stand-in from fxtl_autopatch"]
    try:
        manager.root.add_lambda_guard(check, description)
    except TypeError:
        manager.root.add_lambda_guard(check, description, None)  # newer: a user stack as well
    manager.diff_guard_root = manager.root
    return manager


class _Link:
    def __init__(self, entry: Any, following: "_Link | None") -> None:
        self._entry, self.next = entry, following

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entry, name)


def chain(entries: list[Any]) -> _Link | None:
    """The entries as the linked list that Dynamo walks."""
    first = None
    for entry in reversed(entries):
        first = _Link(entry, first)
    return first
