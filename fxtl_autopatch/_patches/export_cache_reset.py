"""Strict export empties Dynamo's cache: for the model's `forward` or, in newer versions, all of it.

Other threads' warm functions compile again, and a thread that is waiting to compile one of them
goes on to write to freed memory, which kills the process. Now what others may be using stays.
An export's own graphs count against no limit (see duplicate_compiles), so they can stay too.
"""

from collections.abc import Callable
from types import CodeType
from typing import Any

from .._activity import Activity
from .._edits import substitute, surround, together
from .._errors import NotNeeded
from .._target import Target
from ._cache_entries import real_entries
from ._compile_lock import LOCKED, compile_lock
from .duplicate_compiles import under_way

_IF_ONLY = """
if not _fxtl_Activity().any_threads():
    BODY
"""


def whole_cache(target: Target) -> None:
    if "import reset" not in target.source.text:
        raise NotNeeded("strict export does not reset Dynamo")
    target.edit_naming("reset", surround(r"reset\(\)", _IF_ONLY), Activity=Activity)


def one_function(target: Target) -> None:
    # Freeing a cache runs finalizers, which let another export in to read what is half gone.
    edit = together(
        surround(r"remove_from_cache\(|\w+ = opt_f\(", LOCKED),
        substitute("remove_from_cache", "_fxtl_unless_in_use(HERE)"),
    )
    target.edit("export", edit, compile_lock=compile_lock, unless_in_use=_unless_in_use)


def _unless_in_use(stock: Callable[[Any], None]) -> Callable[[Any], None]:
    def remove_from_cache(function: Any) -> None:
        if not Activity().any_threads() or not _in_use(function):
            stock(function)

    return remove_from_cache


def _in_use(function: Any) -> bool:
    code = getattr(getattr(function, "forward", function), "__code__", None)
    # Given anything without code, torch resets everything.
    return type(code) is not CodeType or bool(real_entries(code)) or code in under_way.values()
