"""Strict export frees other threads' compiled code. It empties Dynamo's cache: for the model's
`forward` or, in newer versions, all of it.

Other threads' warm functions compile again, and a thread that is waiting to compile one of them
goes on to write to freed memory, which kills the process. Now the cache stays if another living
thread has compiled into it, or is doing so. The export's own graph then counts against no limit.
"""

from collections.abc import Callable
from types import CodeType
from typing import Any

import torch

from fxtl_autopatch._compiler.cache_entries import compiles, in_callback
from fxtl_autopatch._compiler.compile_lock import DYNAMO
from fxtl_autopatch._rewrite.edits import substitute, surround, under
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state.jobs import has_stopped
from fxtl_autopatch._state.threads import get_ident, owner

PATCH = Patch("strict export freeing other threads' compiled code", needs=("duplicate_compiles",))


def _others_use(code: CodeType | None = None) -> bool:
    """Whether another thread is compiling this code, or any, or has done and is still alive."""
    used: list[CodeType | None]
    used = [used for thread, used in list(in_callback.values()) if thread != get_ident()]
    for made in [reference() for reference in compiles.valuerefs()]:
        thread = made.thread() if made else None
        if made and thread is not None and thread is not owner() and not has_stopped(thread):
            used += [] if made.is_gone() else [made.frame_code()]
    return any(code is None or code is other for other in used)


@PATCH.step("torch._dynamo.functional_export", since=(2, 9))
def whole_cache(target: Target) -> None:
    target.only_with("reset", since=(2, 10))
    edit = surround("reset()", by="if not _fxtl_others_use():\n    BODY")
    target.edit_naming("reset", edit, others_use=_others_use)


@PATCH.step("torch._dynamo.eval_frame")
def one_function(target: Target) -> None:
    # Freeing a cache runs finalizers, which let another export in to read what is half gone.
    target.edit(
        "export",
        surround("remove_from_cache()", by=under("_fxtl_dynamo")),
        surround("result_traced = opt_f()", by=under("_fxtl_dynamo")),
        substitute("remove_from_cache", by="_fxtl_unless_in_use(HERE)"),
        dynamo=DYNAMO,
        unless_in_use=_unless_in_use,
    )


def _unless_in_use(stock: Callable[[Any], None]) -> Callable[[Any], None]:
    def remove_from_cache(function: Any) -> None:
        code = getattr(getattr(function, "forward", function), "__code__", None)
        api = torch._C._dynamo.eval_frame
        if not _others_use(code):  # given something without code, torch resets everything
            stock(function)
        elif code is not None and hasattr(api, "set_code_exec_strategy"):
            # Past the recompile limit the code is marked as never to be traced again.
            usual = api._FrameAction.DEFAULT
            api.set_code_exec_strategy(code, api._FrameExecStrategy(usual, usual))

    return remove_from_cache
