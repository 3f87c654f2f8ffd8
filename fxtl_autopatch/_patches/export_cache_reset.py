"""Strict export empties Dynamo's cache: for the model's `forward` or, in newer versions, all of it.

Other threads' warm functions compile again, and a thread that is waiting to compile one of them
goes on to write to freed memory, which kills the process. Now what others may be using stays.
An export's own graphs count against no limit (see duplicate_compiles), so they can stay too.
"""

import functools
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any

from .._activity import Activity
from .._edits import surround
from .._errors import NotNeeded
from .._target import Target
from ._cache_entries import real_entries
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
    def unless_in_use(stock: Callable[[Any], None]) -> Callable[[Any], None]:
        @functools.wraps(stock)
        def remove_from_cache(function: Any) -> None:
            exporting = sys._getframe(1).f_globals is vars(target.module)
            if not exporting or not Activity().any_threads() or not _in_use(function):
                stock(function)

        return remove_from_cache

    target.replace("remove_from_cache", unless_in_use)


def _in_use(function: Any) -> bool:
    code = getattr(getattr(function, "forward", function), "__code__", None)
    # Given anything without code, torch resets everything.
    return type(code) is not CodeType or bool(real_entries(code)) or code in under_way.values()
