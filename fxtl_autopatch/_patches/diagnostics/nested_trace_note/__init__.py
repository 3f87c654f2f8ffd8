"""A user who rightly gets the nested-trace error would look for a race that is not there. Now the
error has a note that says that threads are not the cause.

Everything written about that error blames threads, which with this package cannot be the cause.
Only the `raise` is edited, so a call that does not fail pays nothing.
"""

from fxtl_autopatch._errors import NotNeeded
from fxtl_autopatch._rewrite.edits import surround
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target

PATCH = Patch(
    "blaming threads for a real nested trace (adds a note)", needs=("fx_flag", "fx_patcher")
)

_NOTE = (
    "fxtl_autopatch is active, so threads are not the cause: this thread is itself tracing "
    "(symbolic_trace, make_fx or export) code that calls a torch.compile'd function. Trace the "
    "uncompiled function or module instead, or trace inside "
    "`with torch._dynamo.config.patch(error_on_nested_fx_trace=False):`."
)
# It names nothing of ours, for this code can be pickled by value. With the error turned off, the
# branch calls the function, whose own errors come from a deeper frame.
_ANNOTATE = f"""
try:
    BODY
except RuntimeError as _fxtl_error:
    if _fxtl_error.__traceback__.tb_next is None:
        _fxtl_error.add_note({_NOTE!r})
    raise
"""


@PATCH.step("torch._dynamo.eval_frame")
def apply(target: Target) -> None:
    if not hasattr(BaseException, "add_note"):
        raise NotNeeded("exceptions have no notes before Python 3.11")
    edit = surround("if config.error_on_nested_fx_trace: ...", by=_ANNOTATE)
    target.edit("_TorchDynamoContext.__call__", edit)
