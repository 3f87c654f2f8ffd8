"""A little of torch's work cannot be isolated, and crashes when two threads do it at once. These
locks make the threads take turns there.

Stock PyTorch does not wait at these places, so the holder of a lock may be waiting for a helper
that wants the same lock. A holder therefore hands its helpers a second mutex, for which they take
turns among themselves. Use a lock as `with lock.mutex(), lock.held():`. No interrupt can come
between taking the mutex and the `with` statement that will release it.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from . import shared_changes
from .blocks import Switch
from .mutex import Mutex
from .threads import at_fork


class _Level:
    """The mutex for one set of threads: all of them, or the helpers of one holder."""

    def __init__(self) -> None:
        self.mutex: Any = Mutex()
        self.is_held = False
        _levels.add(self)


class Lock:
    def __init__(self, *, admits_helpers: bool = True) -> None:
        self._level, self._admits_helpers = Switch(_Level()), admits_helpers

    def mutex(self) -> Any:
        level = self._level.get()
        if level.is_held:
            self.note_wait()
        return level.mutex

    def note_wait(self) -> None:
        """For the harness of the races to replace, which must know when a thread has to wait."""

    def is_held_elsewhere(self) -> bool:
        """Whether it is held by a thread that this one does not work for."""
        outermost = self._level.shared
        return bool(outermost.is_held and self._level.get() is outermost)

    @contextmanager
    def held(self) -> Iterator[None]:
        level = self._level.get()
        try:
            level.is_held = True
            with self._level.open(value=_Level(), for_helpers=self._admits_helpers):
                yield
        finally:
            level.is_held = False


def lock_of(subject: object, *, admits_helpers: bool = True) -> Lock:
    """The lock of this one object. It lasts for as long as some thread has it or waits for it."""
    with shared_changes.lock:
        return _by_subject.setdefault(id(subject), Lock(admits_helpers=admits_helpers))


def free_in_child(mutex: Any) -> bool:
    """A thread that held the mutex at a fork does not exist in the child."""
    if vanished := hasattr(mutex, "_at_fork_reinit") and not mutex._is_owned():
        mutex._at_fork_reinit()
    return vanished


def _free_all() -> None:
    for level in _levels:
        if free_in_child(level.mutex):
            level.is_held = False


_levels: "weakref.WeakSet[_Level]" = weakref.WeakSet()
_by_subject: "weakref.WeakValueDictionary[int, Lock]" = weakref.WeakValueDictionary()
at_fork(after_in_child=_free_all)
