"""Gives one thread a default dtype of its own, and leaves the one in C++ alone.

A torch function mode on that thread's stack gives it the results of the other dtype.
`_readers.py` covers the places that no mode sees.
"""

import functools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from fxtl_autopatch._state import helpers, shared_changes
from fxtl_autopatch._state.jobs import Job
from fxtl_autopatch._state.slots import Slot

from ._readers import imitated, mode, prepare
from .traced import Imitation

_made_here = Slot(None)  # what ends the imitation, unless it is that of the thread that it helps


def imitate(dtype: Any) -> None:
    """From now on this thread has that dtype. With None it has the process's again."""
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


def _begin() -> None:
    _put_on_stack(imitation := Imitation())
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


def _put_on_stack(imitation: Any) -> None:
    """It goes under the modes of `with` blocks, which pop from the top, and over the default
    device's, which torch expects at the bottom."""
    modes = [torch.overrides._pop_mode() for _ in range(torch._C._len_torch_function_stack())]
    modes = [other for other in reversed(modes) if type(other) is not Imitation]
    if imitation is not None:
        modes.insert(sum(type(other).__name__ == "DeviceContext" for other in modes[:1]), imitation)
    for other in modes:
        torch.overrides._push_mode(other)
    mode.set(imitation)
