"""Threads that call `torch.set_default_dtype` get each other's dtype, for C++ has only one.

The thread that acts first gets the real dtype, and a bare call still sets it for every thread. Now
a thread that sets a different dtype meanwhile gets the results of that one, and the process's
stays. That is called imitating the dtype.

A library sets the dtype only in order to put it back, so its dtype is not meant for other threads.
It is imitated if another thread uses torch, and while a model is being built beside any thread.
Otherwise it is real, and a thread that turns to torch meanwhile imitates the dtype from before.
"""

import threading
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch

from fxtl_autopatch._rewrite.edits import prologue, substitute, wrap_body
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state import company
from fxtl_autopatch._state.blocks import Block, Switch
from fxtl_autopatch._state.callers import called_by_user, calling_module
from fxtl_autopatch._state.helpers import Listener
from fxtl_autopatch._state.jobs import Clock, Job, has_stopped
from fxtl_autopatch._state.slots import Slot
from fxtl_autopatch._state.threads import current_job

from ._imitating import after_a_backward, imitate, through_a_backward
from ._readers import (
    imitated,
    is_only_for_the_imitation,
    mode,
    seen,
    with_factories,
    with_own_dtype,
)
from .traced import real_default

PATCH = Patch("threads that set a default dtype getting each other's")

LIBRARIES: set[str] = set()  # the packages that set the dtype only in order to put it back
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass
class _Claim:
    """What a thread has set. A call that returns to `before` is taken for the end of a scope."""

    job: Job
    before: Any
    came_first: bool  # if not, `before` may be another thread's dtype
    is_real: bool = False
    dtype: Any = None
    imitation: Any = None  # the mode with which the job imitates `dtype`, weakly


_claims: "WeakKeyDictionary[threading.Thread, _Claim]" = WeakKeyDictionary()
_outside: Any = None  # the process's dtype once every scope has ended


def _drop_ended_claims(caller: Job, dtype: Any) -> None:
    """A job that has ended has no claim, and a later call replaces its dtype, as on stock. That
    goes for the later tasks of its worker too."""
    global _outside
    for thread, claim in _all_claims():
        # A pool's initializer has set the dtype for all the tasks of its worker.
        if claim.job.has_ended() and (claim.job.is_task or has_stopped(thread)):
            if claim.imitation is not None and (imitation := claim.imitation()) is not None:
                imitation.dtype = None
            if claim.dtype != dtype and claim.job.parent in [*caller.lineage()]:
                claim.job.imitated_dtype = None  # so that a late wait does not bring it back
            if _claims.get(thread) is claim:
                _claims.pop(thread, None)
                _outside = claim.dtype if claim.is_real else _outside  # it was meant for good


def _all_claims() -> list[tuple[threading.Thread, _Claim]]:
    threads = [thread for reference in _claims.keyrefs() if (thread := reference()) is not None]
    return [(thread, claim) for thread in threads if (claim := _claims.get(thread)) is not None]


def _by_user(dtype: Any) -> Any:
    global _outside
    job = current_job()
    if job.thread is None or _library_scope.get() is not None:
        return _by_torch(dtype)
    job.set_dtype_at = Clock.tick()
    _drop_ended_claims(job, dtype)
    if imitated() is not None and job.thread not in _claims:  # it works inside another's scope
        job.first_dtype = job.first_dtype or seen()
        job.imitated_dtype = None if dtype == job.first_dtype else dtype
        return _by_torch(dtype)
    # The claim comes before the look at the others, so that two threads cannot miss each other.
    new = _Claim(job, seen(), came_first=False)
    claim = _claims.setdefault(job.thread, new)
    claim.dtype, claim.is_real = dtype, True
    others = [other for _, other in _all_claims() if other is not claim]
    if claim is new and not others:
        claim.came_first, _outside = True, real_default()
    ends = claim is not new and dtype == claim.before
    in_use = {other.dtype for other in others if other.is_real}
    if ends:
        del _claims[job.thread]
        if not claim.came_first:
            dtype = next(iter(in_use), _outside or dtype)
    claim.is_real = in_use <= {dtype}
    if claim is new:
        imitate(None)  # another thread may be switching off the mode of this worker's last task
    imitate(None if claim.is_real else dtype)
    claim.imitation = None if claim.is_real else ref(mode.get())
    job.imitated_dtype = None if claim.is_real or ends else dtype
    return dtype if claim.is_real else None


class _LibraryScope:
    """A library has set the dtype, and will put it back."""

    def __init__(self) -> None:
        self.before, self.imitated_before = seen(), imitated()
        self.newcomers: list[Any] = []  # the modes with which they imitate `before`
        self._block: Block | None = None
        self.is_real = imitated() is None and not company.others_may_compute()
        if imitated() is None and not self.is_real and _step_is_next.get():
            # This comes before the look at the others, so that two threads cannot miss each other.
            self._block = _inside.open(value=self, for_helpers=True)
            company.awaiting_newcomers.add(self)
            self.is_real = not company.others_use_torch()
            if not self.is_real:
                self.end()

    def end(self) -> None:
        company.awaiting_newcomers.discard(self)
        if self._block is not None:
            self._block.close()
        for imitation in self.newcomers:
            if imitation.dtype == self.before:
                imitation.dtype = None


_library_scope = Slot(None)
_step_is_next = Slot(False)
_inside = Switch(None)  # the real scope that this thread has opened, or that it helps with


def step_begins() -> None:
    """The next dtype that a library sets in this thread is for running a model. Lightning sets it
    by the same calls to build one, so its precision plugins have to say which it is."""
    _step_is_next.set(True)


def _by_library(dtype: Any) -> Any:
    scope = _library_scope.get() or _LibraryScope()
    _step_is_next.set(False)
    ends = dtype == scope.before
    _library_scope.set(None if ends else scope)
    if scope.is_real:
        torch._C._set_default_dtype(dtype)  # at once, for the newcomers are about to rely on it
    else:
        imitate(scope.imitated_before if ends else dtype)
    if ends:
        scope.end()
    return dtype if scope.is_real else None


def _by_torch(dtype: Any) -> Any:
    if imitated() is None:
        return dtype
    if dtype != imitated():
        imitate(dtype)
    return None


class _Follows(Listener):
    def waited_for(self, helper: Job) -> None:
        """As on stock, whoever waits for a helper goes on with the dtype that it has left set,
        unless the waiter has set one since."""
        dtype, helper.imitated_dtype = helper.imitated_dtype, None
        if dtype is not None and helper.set_dtype_at > (job := current_job()).set_dtype_at:
            torch.set_default_dtype(dtype)
            job.set_dtype_at = helper.set_dtype_at

    def uses_torch(self) -> None:
        if imitated() is not None:
            return
        scopes = [each for each in list(company.awaiting_newcomers) if type(each) is _LibraryScope]
        if scopes and _inside.get() is not scopes[0]:
            imitate(scopes[0].before)
            scopes[0].newcomers.append(mode.get())
            if scopes[0] not in company.awaiting_newcomers:  # it has ended meanwhile
                scopes[0].end()


def _for_the_process(dtype: Any) -> Any:
    """Set this thread's dtype. Returns what to set in C++, or None to leave that alone."""
    if not any(dtype is known for known in _FLOATS):
        return dtype  # for torch to refuse
    company.note_use()
    # Only the stack tells whether a call is the program's own, a library's or torch's.
    if calling_module(exactly=("torch",)).partition(".")[0] in LIBRARIES:
        return _by_library(dtype)
    return _by_user(dtype) if called_by_user(exactly=("torch",)) else _by_torch(dtype)


_DECIDE = """
if not torch.compiler.is_dynamo_compiling() and d is not None:
    if (d := _fxtl_for_the_process(d)) is None:
        return
"""
_IN_A_BACKWARD = """
_fxtl_mode_before = _fxtl_dtype_mode.get()
try:
    with _fxtl_through_a_backward():
        BODY
finally:
    _fxtl_after_a_backward(_fxtl_mode_before)
"""
_OWN_PARTS = """
if not torch.compiler.is_dynamo_compiling() and dtype is None and layout != torch.jagged:
    tensor_list = _fxtl_with_own_dtype(tensor_list)
"""


@PATCH.step("torch")
def apply(target: Target) -> None:
    target.edit("set_default_dtype", prologue(_DECIDE), for_the_process=_for_the_process)
    graph = target.other("torch.autograd.graph")
    graph.edit(
        "_engine_run_backward",
        wrap_body(_IN_A_BACKWARD),
        dtype_mode=mode,
        through_a_backward=through_a_backward,
        after_a_backward=after_a_backward,
    )
    nested = target.other("torch.nested")
    nested.edit("nested_tensor", prologue(_OWN_PARTS), with_own_dtype=with_own_dtype)
    target.listen(_Follows())
    when = "while a thread imitates a default dtype"
    target.declare(
        "torch.__class__", f"has properties for get_default_dtype, finfo and range {when}"
    )
    target.declare("torch.overrides.__class__", f"has a property for has_torch_function {when}")
    target.declare("torch.Tensor.__new__", f"is defined {when}")
    target.declare("torch.ScriptFunction.__call__", f"is wrapped, as is ScriptMethod's, {when}")


@PATCH.step("torch._dynamo.variables.torch")
def compiled_factories(target: Target) -> None:
    """A Dynamo that has no such list leaves modes to the run of the graph."""
    if target.source.mentions("def get_overridable_functions"):
        edit = substitute("get_overridable_functions()", by="_fxtl_with_factories(HERE)")
        path = "TorchInGraphFunctionVariable.torch_function_override_enabled"
        target.edit(path, edit, with_factories=with_factories)


@PATCH.step("torch._dynamo.variables.higher_order_ops")
def compiled_bodies(target: Target) -> None:
    if target.has_feature("can_dispatch_torch_function", since=(2, 9)):
        unless_ours = "HERE and not _fxtl_is_only_for_the_imitation(tx, args, kwargs)"
        edit = substitute("can_dispatch_torch_function(tx, args, kwargs)", by=unless_ours)
        path = "TorchHigherOrderOperatorVariable.call_function"
        target.edit(path, edit, is_only_for_the_imitation=is_only_for_the_imitation)
