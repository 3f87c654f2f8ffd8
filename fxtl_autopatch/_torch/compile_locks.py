"""Queueing for the little work that cannot be done per thread.

Stock PyTorch does not wait at these places, so no program expects to. The holder may be waiting for
the very thread that wants the lock, as a backend does for its helper. A thread therefore stops
waiting, and goes on as on stock, once the holder has been idle for a while.
"""

import os
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .._state import holds
from .._state.slots import Tally
from .clocks import cpu_time

PATIENCE = 15.0  # seconds


class Queue(Tally):
    """A reentrant lock that cannot deadlock, unless it is told to be patient for ever."""

    def __init__(self, *, patient: bool = False) -> None:
        super().__init__()
        self._patient = patient
        self._lock = threading.RLock()
        self.holder: int | None = None  # its native id
        _queues.add(self)

    def lock(self) -> Any:
        return self._lock

    @contextmanager
    def turn(self) -> Iterator[None]:
        lock = self.lock()
        if not (lock.acquire(blocking=False) or self._wait(lock)):
            yield
            return
        try:
            with self.holding():
                yield
        finally:
            lock.release()

    @contextmanager
    def holding(self) -> Iterator[None]:
        outer, self.holder = self.holder, threading.get_native_id()
        try:
            yield
        finally:
            self.holder = outer

    def _wait(self, lock: Any) -> bool:
        self.meetings += 1
        while True:
            holder, before = self.holder, cpu_time(self.holder) or 0
            if lock.acquire(timeout=PATIENCE):
                return True
            busy = ((cpu_time(holder) or 0) - before) / 1e9 > PATIENCE / 100
            if self.holder == holder and not busy and not self._patient:
                return False


class _DynamoQueue(Queue):
    def lock(self) -> Any:
        return getattr(sys.modules.get("torch._dynamo.convert_frame"), "compile_lock", self._lock)

    def is_mine(self) -> bool:
        return self.lock()._is_owned()  # type: ignore[no-any-return]


@contextmanager
def turn_at(subject: object, tally: Tally) -> Iterator[None]:
    """A turn in the queue of this one object."""
    with holds.lock:
        tally.meetings += id(subject) in _by_subject
        queue = _by_subject.setdefault(id(subject), Queue())
    with queue.turn():
        yield


def _free_in_child() -> None:
    """A lock's holder does not survive a fork."""
    for queue in _queues:
        if hasattr(lock := queue.lock(), "_at_fork_reinit") and not lock._is_owned():
            lock._at_fork_reinit()


_queues: "weakref.WeakSet[Queue]" = weakref.WeakSet()
_by_subject: "weakref.WeakValueDictionary[int, Queue]" = weakref.WeakValueDictionary()
DYNAMO = _DynamoQueue()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_in_child)
