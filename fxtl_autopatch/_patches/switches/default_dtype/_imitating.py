"""Gives one thread a default dtype of its own, and leaves the one in C++ alone.

A torch function mode on that thread's stack gives it the results of the other dtype.
`_readers.py` covers the places that no mode sees.
"""

import functools
import sys
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from fxtl_autopatch._state import helpers, shared_changes
from fxtl_autopatch._state.jobs import Job
from fxtl_autopatch._state.slots import Slot
from fxtl_autopatch._state.threads import Local, get_ident, this_thread

from ._readers import imitated, mode, prepare
from .traced import Imitation

_made_here = Slot(None)  # what ends the imitation, unless it is that of the thread that it helps
_inside_a_call = Slot(None)  # the mode that `_back_on_the_stack` has made
_of_thread = Local()


def imitate(dtype: Any) -> None:
    """From now on this thread has that dtype. With None it has the process's again."""
    if (inner := _inside_a_call.get()) is not None:
        inner.dtype = dtype
        return
    if _made_here.get() is None:
        if dtype is None and imitated() is None:
            return
        _begin()
    mode.get().dtype = dtype
    if dtype is None:
        block, release = _made_here.get()
        _put_on_stack(None)
        _made_here.set(None)
        block.close()
        release()


class _AtThreadsEnd:
    """Takes the mode off the stack of a thread that ends with it. C++ would drop the mode only
    after `join` has returned, and abort the process if Python is shutting down by then."""

    def __init__(self) -> None:
        self.thread = get_ident()

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        # A forked child drops what the parent's other threads held.
        if not is_finalizing() and get_ident() == self.thread:
            _restack(None)


def _begin() -> None:
    # Python drops a foreign thread's locals whenever it returns to C++, and not at its end.
    if this_thread() is not None and not hasattr(_of_thread, "end"):
        _of_thread.end = _AtThreadsEnd()
    _put_on_stack(imitation := Imitation(_call_custom_operator))
    shared_changes.hold(__name__, id(imitation), prepare)
    # The finalizer is for a thread that ends without putting its dtype back.
    release = weakref.finalize(imitation, shared_changes.release, __name__, id(imitation))
    block = helpers.running_helpers_in(functools.partial(_sharing, weakref.ref(imitation)))
    weakref.finalize(imitation, block.close)
    _made_here.set((block, release))


@contextmanager
def _sharing(imitation: Any, helper: Job) -> Iterator[None]:
    """Surrounds the work of a helper."""
    outer = mode.get()
    with _made_here.set_to(None):
        try:
            _put_on_stack(imitation())
            yield
        finally:
            if _made_here.get() is not None:
                imitate(None)
            _put_on_stack(outer)


def through_a_backward() -> AbstractContextManager[None]:
    """For hooks and a checkpoint's recompute. The engine hands its caller's stack of modes to the
    devices' threads, so they need nothing more."""
    if imitated() is None or mode.get() in torch.overrides._get_current_function_mode_stack():
        return nullcontext()
    return _back_on_the_stack()


def after_a_backward(before: Any) -> None:
    """The engine has put the stack back as it was, though a hook may have begun an imitation."""
    if mode.get() is not before:
        _put_on_stack(mode.get())


def _call_custom_operator(operator: Any, name: str, args: Any, kwargs: Any) -> Any:
    """For a kernel that is written in Python. It goes straight to the dispatcher, for any other
    call would come back to the mode."""
    is_traced = torch._C._len_torch_dispatch_stack()  # no kernel runs then
    if name not in torch.library._defs or is_traced or imitated() is None:
        return operator(*args, **kwargs)
    if torch._C._len_torch_function_stack():  # the default device's, which stock takes off too
        with torch.overrides._pop_mode_temporarily():
            return _call_custom_operator(operator, name, args, kwargs)
    if isinstance(operator, torch._ops.OpOverloadPacket):
        operator = getattr(operator, torch._C._jit_resolve_packet(name, *args, **kwargs))
    with _back_on_the_stack():
        return torch._C._dispatch_call_boxed(operator._handle, *args, **kwargs)


@contextmanager
def _back_on_the_stack() -> Iterator[None]:
    """Torch takes a mode off the stack for the length of each call that it sees, so the program's
    code that such a call runs would get the real dtype. This gives that code a mode of its own.

    The engine puts the stack back as it was after each node. So when that code sets a dtype, the
    mode must stay where it is, and only its dtype may change.
    """
    inner = Imitation(_call_custom_operator)
    inner.dtype = before = imitated()
    try:
        with mode.set_to(inner), _inside_a_call.set_to(inner), inner:
            yield
    finally:
        if inner.dtype != before:
            imitate(inner.dtype)


def _put_on_stack(imitation: Any) -> None:
    _restack(imitation)
    mode.set(imitation)


def _restack(imitation: Any) -> None:
    """It goes under the modes of `with` blocks, which pop from the top, and over the default
    device's, which torch expects at the bottom."""
    modes = [torch.overrides._pop_mode() for _ in range(torch._C._len_torch_function_stack())]
    modes = [other for other in reversed(modes) if type(other) is not Imitation]
    if imitation is not None:
        modes.insert(sum(type(other).__name__ == "DeviceContext" for other in modes[:1]), imitation)
    for other in modes:
        torch.overrides._push_mode(other)
