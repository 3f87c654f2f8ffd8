"""A thread that waited for the compile lock compiles again what was compiled meanwhile.

Each duplicate counts against the recompile limit, and past the limit calls run eagerly. Dynamo's
cache look-up can also miss an entry that another thread is moving to the front, with the same
result. So look again, before waiting for the lock and after getting it.
"""

import dataclasses
import weakref
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch

from .._edits import surround, together, wrap_body
from .._target import Target
from .._threads import only_thread
from ._cache_entries import (
    all_entries,
    chain,
    is_stand_in,
    manager_field,
    manager_of,
    passes,
    real_entries,
    stand_in,
)

_BEGIN = """
_fxtl_turn = _fxtl_Turn(self, frame)
BODY
"""
_LOOK_AGAIN = """
if _fxtl_turn.look():
    return _fxtl_turn.found
with compile_lock:
    if _fxtl_turn.look():
        return _fxtl_turn.found
    cache_entry, frame_state = _fxtl_turn.history(cache_entry, frame_state)
    BODY
"""


class _Origin:
    """What a guard manager was compiled for. It keeps none of that alive."""

    def __init__(self, turn: "Turn", result: Any) -> None:
        guarded = getattr(result, "guarded_code", result)
        self.frame_code, self.code = weakref.ref(turn.frame.f_code), weakref.ref(guarded.code)
        self.region = turn.region
        try:
            self.backend: Callable[[], object] = weakref.ref(turn.backend)
        except TypeError:
            self.backend = lambda backend=turn.backend: backend  # type: ignore[misc]
        self.guarded = dataclasses.replace(guarded, **{"code": None, manager_field(guarded): None})
        # Older versions of torch return the guarded code bare.
        self.result = result is not guarded and dataclasses.replace(result, guarded_code=None)

    def suits(self, turn: "Turn") -> bool:
        backend = self.backend()
        return (
            self.frame_code() is turn.frame.f_code
            and self.region in (turn.region, -1)
            and type(backend) is type(turn.backend)
            and (backend is turn.backend or bool(backend == turn.backend))
        )

    def again(self, manager: Any, frame_code: CodeType) -> Any:
        fields = {"code": self.code(), manager_field(self.guarded): stand_in(manager, frame_code)}
        guarded = dataclasses.replace(self.guarded, **fields)
        return dataclasses.replace(self.result, guarded_code=guarded) if self.result else guarded


# C++ files a result only after the lock is free, so the next thread may not find it in the cache
# yet. It holds on to the result until the frame has run, and that is how long it stays in here.
_recent: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
# The code of each frame that is inside the callback, which holds a pointer to that code's cache.
under_way: "dict[weakref.ref[Turn], CodeType]" = {}


class Turn:
    """One visit of Dynamo's frame callback to the compile lock."""

    def __init__(self, callback: Any, frame: Any) -> None:
        under_way[weakref.ref(self, under_way.pop)] = frame.f_code
        self.frame, self.found, self.company = frame, None, False
        self.backend = _innermost(callback)
        self.exporting = callback.hooks.guard_export_fn is not None
        api = torch._C._dynamo.eval_frame
        self.region = getattr(api, "get_eval_frame_isolate_recompiles_id", lambda: -1)()

    def look(self) -> bool:
        # A thread that has seen no other cannot have missed anything.
        self.company = self.company or not only_thread()
        if not self.company:
            return False
        code = self.frame.f_code
        results = [manager_of(r) for ref in _recent.valuerefs() if (r := ref()) is not None]
        for manager in dict.fromkeys([*map(manager_of, real_entries(code)), *results]):
            origin = getattr(manager, "_fxtl_origin", None)
            if origin and origin.suits(self) and passes(manager, self.frame.f_locals):
                if origin.code() is None or _ranks_compile_together():
                    return False
                self.found = origin.again(manager, code)
                return True
        return False

    def history(self, first_entry: Any, frame_state: Any) -> tuple[Any, Any]:
        """The cache as it is now, without stand-ins, and safe from reordering by other threads."""
        code = self.frame.f_code
        if self.company and self.exporting:
            return None, {}  # as after the reset that export_cache_reset may have left out
        if not self.company and not any(map(is_stand_in, all_entries(code))):
            return first_entry, frame_state
        return chain(real_entries(code)), frame_state

    def record(self, result: Any) -> Any:
        guarded = getattr(result, "guarded_code", result)
        if not dataclasses.is_dataclass(guarded):
            return result
        manager, origin = manager_of(guarded), _Origin(self, result)
        if self.company and self.exporting:  # runs this once, and must not count as a compile
            return origin.again(manager, self.frame.f_code)
        manager._fxtl_origin = origin
        if not only_thread():
            _recent[id(guarded)] = guarded
        return result


def _innermost(callback: Any) -> Any:
    """The backend, found the way the cache look-up finds it."""
    for link in ("_torchdynamo_orig_backend", "_torchdynamo_orig_callable"):
        if hasattr(callback, link):
            while hasattr(callback, link):
                callback = getattr(callback, link)
            break
    return callback


def _ranks_compile_together() -> bool:
    """With guard collectives on, a rank must compile when another does, hit or no hit."""
    swap = getattr(torch._C._dynamo.eval_frame, "set_guard_complete_hook", lambda hook: None)
    hook = swap(None)
    if hook is not None:
        swap(hook)
    return hook is not None


def apply(target: Target) -> None:
    target.get("torch._C._dynamo.eval_frame._debug_get_cache_entry_list")
    manager_field(target.get("GuardedCode"))
    edit = surround(r"with compile_lock\b", _LOOK_AGAIN, returns="_fxtl_turn.record(HERE)")
    target.edit("CatchErrorsWrapper.__call__", together(edit, wrap_body(_BEGIN)), Turn=Turn)
    if target.has("_get_cache_entries_for_region"):
        # Newer versions ask C++ for the entries themselves.
        target.replace(
            "_get_cache_entries_for_region",
            lambda stock: lambda *args: [e for e in stock(*args) if not is_stand_in(e)],
        )
        target.replace("_get_total_cache_entry_count", lambda stock: lambda c: len(real_entries(c)))
