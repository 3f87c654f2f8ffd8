"""`torch.set_default_dtype`, whose value is process-wide in C++.

A call still sets it for every thread, unless another running thread has set a different one. The
newcomer then imitates its dtype, so that both keep their own. The scope of a library in
`LIBRARIES` is always imitated beside other threads, which therefore never see it.
"""

import threading
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch

from ..._rewrite.edits import prologue
from ..._rewrite.target import Target
from ..._state import helpers
from ..._state.jobs import Job
from ..._state.slots import Slot
from ..._state.threads import current_job, has_company
from ..._torch.callers import called_by_user, calling_module
from ..._torch.own_dtype import imitate, imitated, mode, seen
from ..._traced.dtype_mode import real_default

LIBRARIES: set[str] = set()  # the packages that set the dtype only in order to put it back
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass
class _Claim:
    """What a thread has set. A call that returns to `before` is taken for the end of a scope."""

    before: Any
    came_first: bool  # if not, `before` may be another thread's dtype
    is_real: bool = False
    dtype: Any = None


_claims: "WeakKeyDictionary[threading.Thread, _Claim]" = WeakKeyDictionary()
_outside: Any = None  # the process's dtype once every scope has ended
_library_scope = Slot(None)


def _claims_of_others(own: threading.Thread) -> list[_Claim]:
    global _outside
    found = []
    for reference in _claims.keyrefs():
        thread = reference()
        if thread is None or thread is own or (claim := _claims.get(thread)) is None:
            continue
        if thread.is_alive():
            found.append(claim)
        elif _claims.pop(thread, None) and claim.is_real:  # it was meant for good
            _outside = claim.dtype
    return found


def _by_user(dtype: Any) -> Any:
    global _outside
    job = current_job()
    if job.thread is None:
        return _by_torch(dtype)
    # A helper may set another while this thread waits for it, and a wait cannot be wrapped then.
    helpers.follow_helpers(helpers.FOR_GOOD)
    helpers.WAITS.hold(__name__)
    # The claim comes before the look at the others, so that two threads cannot miss each other.
    new = _Claim(seen(), came_first=False)
    claim = _claims.setdefault(job.thread, new)
    claim.dtype, claim.is_real = dtype, True
    others = _claims_of_others(job.thread)
    if claim is new and not others:
        claim.came_first, _outside = True, real_default()
    ends = claim is not new and dtype == claim.before
    in_use = {other.dtype for other in others if other.is_real}
    if ends:
        del _claims[job.thread]
        if not claim.came_first:
            dtype = next(iter(in_use), _outside or dtype)
    claim.is_real = in_use <= {dtype}
    imitate(None if claim.is_real else dtype)
    job.dtype = None if claim.is_real or ends else dtype
    return dtype if claim.is_real else None


def _after_waiting(helper: Job) -> None:
    """As on stock, whoever waits for a helper goes on with the dtype that it has left set."""
    dtype, helper.dtype = helper.dtype, None
    if dtype is not None:
        torch.set_default_dtype(dtype)


def _by_library(dtype: Any) -> Any:
    if (scope := _library_scope.get()) is None:
        scope = seen(), imitated(), has_company()
    before, imitated_before, is_private = scope
    _library_scope.set(None if dtype == before else scope)
    if not is_private:
        return _by_torch(dtype)
    imitate(imitated_before if dtype == before else dtype)
    return None


def _by_torch(dtype: Any) -> Any:
    if imitated() is None:
        return dtype
    if dtype != imitated():
        imitate(dtype)
    return None


def _for_the_process(dtype: Any) -> Any:
    """Set this thread's dtype. Returns what to set in C++, or None to leave that alone."""
    if not any(dtype is known for known in _FLOATS):
        return dtype  # for torch to refuse
    if calling_module(exactly=("torch",)).partition(".")[0] in LIBRARIES:
        return _by_library(dtype)
    return _by_user(dtype) if called_by_user(exactly=("torch",)) else _by_torch(dtype)


_DECIDE = """
if not torch.compiler.is_dynamo_compiling() and d is not None:
    if (d := _fxtl_for_the_process(d)) is None:
        return
"""


def apply(target: Target) -> None:
    target.edit("set_default_dtype", prologue(_DECIDE), for_the_process=_for_the_process)
    waiting = helpers.after_waiting
    target.change(partial(waiting.append, _after_waiting), partial(waiting.remove, _after_waiting))
    when = "while a thread imitates a default dtype"
    target.declare("torch.__class__", f"has a property for get_default_dtype {when}")
    target.declare("torch.Tensor.__init__", f"is defined {when}")
    target.count(mode)
