"""Python's generator, on the versions that restore it from C++.

C++ saves it before Dynamo's frame callback, and calls `random.setstate` afterwards. Beside other
threads the compile draws from a copy, so there is nothing of its own to undo, and that one call
does nothing.
"""

from typing import Any

from ..._rewrite.edits import wrap_body
from ..._rewrite.target import Target
from ..._streams.routing import others_exist
from .python_draws import RANDOM


def _skip_next_rewind() -> None:
    def setstate(state: Any) -> None:
        RANDOM.setstate = stock

    if others_exist():
        stock, RANDOM.setstate = RANDOM.setstate, setstate


def apply(target: Target) -> None:
    edit = wrap_body("try:\n    BODY\nfinally:\n    _fxtl_skip_next_rewind()")
    target.edit("CatchErrorsWrapper.__call__", edit, skip_next_rewind=_skip_next_rewind)
    target.declare("random.__class__", "has properties at the end of a compile")
