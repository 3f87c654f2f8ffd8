"""A global that torch sets during one thread's work is read by all the others. A slot takes its
place, and holds one value for each thread.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from .threads import Values, local


class Slot:
    """A value that starts as `shared` in every thread."""

    __slots__ = ("holders", "shared")

    def __init__(self, shared: Any = None) -> None:
        self.shared = shared
        # Who holds another value. While that is nobody, a read need not ask which thread it is.
        self.holders: set[object] = set()

    def get(self) -> Any:
        if self.holders:
            values = local.values
            if self in values:
                return values[self]
        return self.shared

    def set(self, value: Any) -> None:
        if value is not self.shared:
            values = local.values
            self.holders.add(id(values))
            values[self] = value
        elif self.holders:
            values = local.values
            values.pop(self, None)
            self.holders.discard(id(values))

    @contextmanager
    def set_to(self, value: Any) -> Iterator[None]:
        outer = self.get()
        try:
            self.set(value)
            yield
        finally:
            self.set(outer)

    def take_over(self, value: Any, *, late: bool) -> None:
        """Start from a global's value. Found late, it may be that of another thread's block."""
        if not late:
            self.set(value)


class MutableSlot(Slot):
    """A slot for an object that is changed in place: each thread makes its own.

    A helper thread starts with `for_helper(the object)`, or makes its own if that is None.
    """

    __slots__ = ("for_helper", "make")

    def __init__(
        self, make: Callable[[], Any], for_helper: Callable[[Any], Any] | None = copy.copy
    ) -> None:
        super().__init__()
        self.make, self.for_helper = make, for_helper

    def get(self) -> Any:
        values = local.values
        if self not in values:
            values[self] = self.make()
        return values[self]

    def set(self, value: Any) -> None:
        local.values[self] = value

    def take_over(self, value: Any, *, late: bool) -> None:
        self.set(value)


def copy_for_helper(values: Values) -> Values:
    """What a thread that works for the owner of `values` starts with. It writes to its copy."""
    copied = values.copy()
    for key, value in list(copied.items()):
        if type(key) is MutableSlot:
            if key.for_helper is None:
                del copied[key]
            else:
                copied[key] = key.for_helper(value)
    return copied


def discard(values: Values) -> None:
    """Say that a helper's copy is no longer in use, so that reads take the quick path again."""
    for key in list(values):
        if isinstance(key, Slot):
            key.holders.discard(id(values))
