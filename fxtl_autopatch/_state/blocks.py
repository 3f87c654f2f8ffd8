"""A `with` statement that sets a process-wide value changes it under every other thread. Here such
a value is a Switch, and the `with` statement is a Block, which changes it for some threads only.

A block is always seen by its own thread, and by threads that are lent that thread's values. A
user's block is also seen by the helpers that are started inside it. One on the main thread usually
surrounds the whole program, so it reaches every thread that starts later, and all standard pools.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from .jobs import MAIN
from .slots import Slot
from .threads import JOB, local

_NOTHING = object()

_of_main_thread: dict["Block", None] = {}  # the user's open blocks there, oldest first


class Block:
    """A value of a Switch, which holds for the threads that see this block while it is open."""

    # For a block that an assignment opened, the value whose return closes it.
    ends_at: Any = _NOTHING
    is_open = True

    def __init__(self, switch: "Switch", value: Any, *, for_helpers: bool = False) -> None:
        self.switch, self.for_helpers = switch, for_helpers
        self.shared = value  # named as in a Slot, so that a read can treat the two alike

    def resume(self) -> None:
        """Make it this thread's innermost block. A generator's may have opened in another."""
        values = local.values
        others = [b for b in values.get(self.switch, ()) if b.is_open and b is not self]
        values[self.switch] = (*others, self)

    def begin(self) -> "Block":
        self.resume()
        self.switch.holders.add(self)
        return self

    def close(self) -> None:
        self.is_open = False
        _of_main_thread.pop(self, None)
        self.switch.holders.discard(self)
        values = local.values
        if not any(block.is_open for block in values.get(self.switch, ())):
            values.pop(self.switch, None)

    def __enter__(self) -> "Block":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class Switch(Slot):
    """A process-wide value, except to a thread that sees a block.

    `holders` are the open blocks, and None if blocks come and go without being listed.
    """

    __slots__ = ()

    def own_block(self) -> Block | None:
        for block in reversed(local.values.get(self, ())):
            if block.is_open:
                return block  # type: ignore[no-any-return]
        return None

    def in_force(self) -> "Block | Switch":
        """The object whose `shared` this thread reads and writes."""
        if not self.holders:
            return self
        if (own := self.own_block()) is not None:
            return own
        job = local.values[JOB]
        blocks = job.blocks.get(self, ())
        if _of_main_thread and (job.thread is None or job.is_task):
            blocks = (*list(_of_main_thread), *blocks)
        for block in reversed(blocks):
            if block.is_open and block.switch is self:
                return block  # type: ignore[no-any-return]
        return self

    def get(self) -> Any:
        return self.in_force().shared if self.holders else self.shared

    def set(self, value: Any) -> None:
        self.in_force().shared = value

    def take_over(self, value: Any, *, late: bool) -> None:
        self.shared = value

    def open(
        self, *, value: Any = _NOTHING, for_helpers: bool = False, by_user: bool = False
    ) -> Block:
        """Begin a block in this thread. One that is opened `by_user` is always `for_helpers`."""
        value = self.get() if value is _NOTHING else value
        block = Block(self, value, for_helpers=for_helpers or by_user).begin()
        if by_user and local.values[JOB] is MAIN:
            _of_main_thread[block] = None
        return block


def blocks_for_helper() -> dict[object, tuple[Any, ...]]:
    """The open blocks that a helper of this thread is to see, by switch and outermost first."""
    values = local.values
    found: dict[object, tuple[Any, ...]] = {}
    own = [blocks for key, blocks in list(values.items()) if isinstance(key, Switch)]
    for blocks in (list(_of_main_thread), *values[JOB].blocks.values(), *own):
        for block in blocks:
            if block.is_open and block.for_helpers:
                outer = [other for other in found.get(block.switch, ()) if other is not block]
                found[block.switch] = (*outer, block)
    return found


class TemporarySwitch(Switch):
    """A switch that is only ever set in order to be put back, so no assignment is process-wide."""

    __slots__ = ()

    def set(self, value: Any) -> None:
        block = self.own_block()
        if block is None:
            block = self.open()
            block.ends_at = block.shared
        block.shared = value
        if block.ends_at is not _NOTHING and block.ends_at == value:
            block.close()


class Entry:
    """One use of a context manager, which other threads may be using too."""

    def __init__(self, manager: object, switches: Iterable[Switch], **options: Any) -> None:
        self.manager, self.values = manager, local.values
        self.blocks = [switch.open(**options) for switch in switches]
        self.saved: dict[str, Any] = {}  # for what the manager would keep on itself
        _entries.append(self)

    def close(self) -> None:
        _entries.remove(self)
        for block in self.blocks:
            block.close()

    def __enter__(self) -> "Entry":
        """Surrounds the manager's __enter__, and closes the blocks only if that fails."""
        return self

    def __exit__(self, kind: object, *error: object) -> None:
        if kind is not None:
            self.close()


_entries: list[Entry] = []


def own_entry(manager: object) -> Entry | None:
    values = local.values
    return next((e for e in _entries[::-1] if e.manager is manager and e.values is values), None)


@contextmanager
def leaving(manager: object) -> Iterator[dict[str, Any]]:
    """Surrounds the manager's __exit__, whose restore goes to its blocks, in whichever thread."""
    entry = own_entry(manager) or next((e for e in _entries[::-1] if e.manager is manager), None)
    if entry is None:
        yield {}
        return
    try:
        for block in entry.blocks:
            block.resume()
        yield entry.saved
    finally:
        entry.close()
