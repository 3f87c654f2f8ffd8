"""A thread that waited for the compile lock compiles again what was compiled meanwhile.

Each duplicate counts against the recompile limit, and past the limit calls run eagerly. Dynamo's
cache look-up can also miss an entry that another thread is moving to the front, with the same
result. Now a thread looks in the cache again, before waiting for the lock and after getting it.
"""

from collections.abc import Callable
from typing import Any

import torch

from fxtl_autopatch._compiler.cache_entries import (
    Compile,
    compiles,
    in_callback,
    is_one_shot,
    mark_invalid,
    real_entries,
    region,
    reorder_again,
)
from fxtl_autopatch._compiler.compile_lock import DYNAMO
from fxtl_autopatch._rewrite.edits import prologue, require, surround, within
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state.company import note_use
from fxtl_autopatch._state.threads import get_ident

PATCH = Patch("repeated compiles using up the recompile limit", needs=(), counts=True)

_LOOK_AGAIN = """
if _fxtl_miss.look(has_waited=False):
    return _fxtl_miss.found
with compile_lock, _fxtl_dynamo.held():
    if _fxtl_miss.look(has_waited=True):
        return _fxtl_miss.found
    cache_entry, frame_state = _fxtl_miss.history()
    BODY
"""
_KEY = "_fxtl_compiles"


class CacheMiss:
    """One call of Dynamo's frame callback."""

    def __init__(self, callback: Any, frame: Any, frame_state: Any) -> None:
        self.callback, self.frame, self.frame_state = callback, frame, frame_state
        self.found, self.beside_others = None, False
        note_use()  # an autograd thread also takes on its caller's state here, before any guard

    def __enter__(self) -> "CacheMiss":
        in_callback[self] = get_ident(), self.frame.f_code
        return self

    def __exit__(self, *error: object) -> None:
        del in_callback[self]

    def look(self, *, has_waited: bool) -> bool:
        # The frame's state goes with its cache, so a reset forgets these too.
        for earlier in self.frame_state.get(_KEY, ()):
            if earlier.serves(self.frame.f_locals, _backend(self.callback), region()):
                if not _ranks_compile_together():
                    self.found = earlier.one_shot(missed=not has_waited)
                PATCH.prevented += self.found is not None
                break
        return self.found is not None

    def history(self) -> tuple[Any, Any]:
        """The cache as it is now, without one-shot entries, and safe from other threads."""
        entries = real_entries(self.frame.f_code)
        # An export finds entries only where export_cache_reset has kept them for other threads.
        self.beside_others = bool(entries) and _is_exports(self.callback.hooks.guard_export_fn)
        if self.beside_others:
            return None, {}
        return entries[0] if entries else None, self.frame_state

    def record(self, result: Any) -> Any:
        if not hasattr(getattr(result, "guarded_code", result), "code"):
            return result
        new = Compile(result, self.frame.f_code, _backend(self.callback), region())
        if self.beside_others:  # the export's graph must not count against other threads' limit
            return new.one_shot()
        kept = [earlier for earlier in self.frame_state.get(_KEY, ()) if not earlier.is_gone()]
        self.frame_state[_KEY] = [new, *kept]
        compiles[id(new)] = new
        return result


def _is_exports(hook: Any) -> bool:
    """Users pass such a hook too, and so does `explain`."""
    in_dynamo = getattr(hook, "__module__", None) == "torch._dynamo.eval_frame"
    return in_dynamo and hook.__qualname__.startswith("export.")


def _backend(callback: Any) -> Any:
    """Found the way that the cache look-up finds it."""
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


def _without_one_shots(stock: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
    return lambda *args: [entry for entry in stock(*args) if not is_one_shot(entry)]


@PATCH.step("torch._dynamo.convert_frame")
def apply(target: Target) -> None:
    target.get("torch._C._dynamo.eval_frame._debug_get_cache_entry_list")
    target.edit(
        "CatchErrorsWrapper.__call__",
        require("cache_entry"),
        require("frame_state"),
        surround("with compile_lock: ...", by=_LOOK_AGAIN, returning="_fxtl_miss.record(HERE)"),
        within("_fxtl_CacheMiss(self, frame, frame_state) as _fxtl_miss"),
        CacheMiss=CacheMiss,
        dynamo=DYNAMO,
    )
    when = "stops moving a hit to the front, once that has made other threads miss"
    target.declare("torch._dynamo's cache", when, reorder_again)
    if target.has_feature("_get_cache_entries_for_region", since=(2, 13)):
        target.replace("_get_cache_entries_for_region", _without_one_shots)
        target.replace("_get_total_cache_entry_count", lambda stock: lambda c: len(real_entries(c)))


@PATCH.step("torch._dynamo.guards")
def invalidation(target: Target) -> None:
    edit = prologue("_fxtl_mark_invalid(self)")
    target.edit("CheckFunctionManager.invalidate", edit, mark_invalid=mark_invalid)
