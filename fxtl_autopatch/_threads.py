"""Where each thread keeps its values."""

import _thread
import gc
import sys
from collections.abc import Callable
from itertools import compress, cycle, starmap
from operator import methodcaller
from types import FrameType
from typing import Any

Values = dict[object, Any]

# gevent replaces these with ones that are per greenlet. Torch's C++ state is per thread.
_gevent = sys.modules.get("gevent.monkey")
Local: Any = _gevent.get_original("_thread", "_local") if _gevent else _thread._local
get_ident: Callable[[], int] = (
    _gevent.get_original("_thread", "get_ident") if _gevent else _thread.get_ident
)

# Each may name the values of a thread on whose behalf the calling thread is working.
lenders: list[Callable[[], Values | None]] = []


class _NoValuesYet:
    def __get__(self, own: Any, owner: object = None) -> Values:
        for lender in lenders:
            if (lent := lender()) is not None:
                return lent  # not kept: this thread's next task may be for someone else
        values: Values = {}
        own.values = values
        return values


# `local.values` always works, and after a thread's first time it runs no Python code.
local = type("_PerThread", (Local,), {"values": _NoValuesYet()})()


def current() -> Values:
    return local.values  # type: ignore[no-any-return]


def top_frames() -> dict[int, FrameType]:
    """Where each thread is. Do not follow `f_back`: on Python 3.11 that can crash the process."""
    if sys.version_info[:2] == (3, 11):
        # There, making the frames can set off a collection, whose finalizers let other threads run
        # on and free what is being read. The three calls are made from C, so nobody sees it off.
        if_collecting = cycle(starmap(gc.isenabled, [()]))
        steps = compress((gc.disable, sys._current_frames, gc.enable), if_collecting)
        results: list[Any] = list(map(methodcaller("__call__"), steps))
        if results:
            # Left in a local of this frame, which is among them, they would all be a dead cycle.
            # Collecting one can strip the attributes from another thread's tensors.
            return results.pop(1)  # type: ignore[no-any-return]
    return sys._current_frames()


def only_thread() -> bool:
    """Whether no other thread is inside Python code."""
    return len(top_frames()) == 1


class Slot:
    """A value that each thread holds for itself. It starts as `shared`."""

    __slots__ = ("holders", "shared")

    def __init__(self, shared: Any = None) -> None:
        self.shared = shared
        # Who holds another value. While that is nobody, hot code need not ask which thread it is.
        self.holders: set[int] = set()

    def get(self, _owner: object = None) -> Any:
        return local.values.get(self, self.shared) if self.holders else self.shared

    def set(self, value: Any) -> None:
        values = local.values
        if value is self.shared:
            values.pop(self, None)
            self.holders.discard(id(values))
        else:
            self.holders.add(id(values))
            values[self] = value


class Fresh(Slot):
    """A slot for something mutable: each thread starts with its own, from `make`."""

    __slots__ = ("make",)

    def __init__(self, make: Callable[[], Any]) -> None:
        super().__init__()
        self.make = make

    def get(self, _owner: object = None) -> Any:
        values = local.values
        if self not in values:
            values[self] = self.make()
        return values[self]

    def set(self, value: Any) -> None:
        local.values[self] = value


class Switch(Slot):
    """A process-wide value, except to a thread that is between `open` and `close`."""

    __slots__ = ("_depth",)

    def __init__(self, shared: Any = None) -> None:
        super().__init__(shared)
        self._depth = object()

    def is_open(self) -> bool:
        return self in local.values

    def open(self) -> None:
        values = local.values
        values[self._depth] = values.get(self._depth, 0) + 1
        self.holders.add(id(values))
        values.setdefault(self, self.shared)

    def close(self) -> None:
        values = local.values
        depth = values.pop(self._depth, 0) - 1
        if depth > 0:
            values[self._depth] = depth
        else:
            values.pop(self, None)
            self.holders.discard(id(values))

    def set(self, value: Any) -> None:
        values = local.values
        if self in values:
            values[self] = value
        else:
            self.shared = value
