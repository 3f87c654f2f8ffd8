"""Explains the nested-trace error when it is rightly raised.

Everything written about that error blames threads, which with this package cannot be the cause.
Only the `raise` is edited, so a call that does not fail pays nothing.
"""

import sys
from typing import Any

from .._edits import surround
from .._errors import NotNeeded
from .._target import Target

_NOTE = (
    "fxtl_autopatch is active, so threads are not the cause: this thread is itself tracing "
    "(symbolic_trace, make_fx or export) code that calls a torch.compile'd function. Trace the "
    "uncompiled function or module instead, or trace inside "
    "`with torch._dynamo.config.patch(error_on_nested_fx_trace=False):`."
)
_ANNOTATE = """
try:
    BODY
except RuntimeError:
    _fxtl_add_note()
    raise
"""


def _add_note() -> None:
    error: Any = sys.exc_info()[1]
    # With the error turned off, the branch calls the function, which may raise anything.
    if error.__traceback__.tb_next is None:
        error.add_note(_NOTE)


def apply(target: Target) -> None:
    if not hasattr(BaseException, "add_note"):
        raise NotNeeded("exceptions have no notes before Python 3.11")
    edit = surround(r"if config\.error_on_nested_fx_trace:", _ANNOTATE)
    target.edit("_TorchDynamoContext.__call__", edit, add_note=_add_note)
