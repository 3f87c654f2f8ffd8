"""Process-wide values that a `with` block changes for some threads only.

A block is always seen by its own thread, and by helpers that have a copy of that thread's values.
A user's block on the main thread, or in a running event loop, usually surrounds a whole job. So it
is also seen by threads that start later, and by the workers of standard pools.
"""

import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from .slots import Slot
from .threads import OWNER, local, this_thread

_POOLS = ("concurrent.futures.thread", "multiprocessing.pool", "anyio.")
_NOTHING = object()


def starts_in(thread: threading.Thread, modules: tuple[str, ...]) -> bool:
    """Whether the thread's target, or else its class, comes from one of these modules."""
    start = getattr(thread, "_target", None) or type(thread)
    return str(getattr(start, "__module__", "")).startswith(modules)


def _surrounds_a_job() -> bool:
    running_loop = getattr(sys.modules.get("asyncio"), "_get_running_loop", lambda: None)
    return this_thread() is threading.main_thread() or running_loop() is not None


class Block:
    # The threads that were running when a public block opened. None for a private block.
    earlier: frozenset[threading.Thread] | None = None
    # For a block that an assignment opened, the value whose return closes it.
    ends_at: Any = _NOTHING
    is_open = True

    def __init__(self, switch: "Switch", value: Any) -> None:
        self.switch, self.shared = switch, value  # `shared`, as the switch calls its own value

    def reaches(self, thread: threading.Thread | None) -> bool:
        return thread is None or thread not in (self.earlier or ()) or starts_in(thread, _POOLS)

    def resume(self) -> None:
        """Make it this thread's innermost block. A generator's may have opened in another."""
        values = local.values
        others = [b for b in values.get(self.switch, ()) if b.is_open and b is not self]
        values[self.switch] = (*others, self)

    def close(self) -> None:
        self.is_open = False
        self.switch.public.pop(self, None)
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

    __slots__ = ("public",)

    def __init__(self, shared: Any = None) -> None:
        super().__init__(shared)
        self.public: dict[Block, None] = {}

    def own_block(self) -> Block | None:
        for block in reversed(local.values.get(self, ())):
            if block.is_open:
                return block  # type: ignore[no-any-return]
        return None

    def visible(self) -> list[Block]:
        """Every open block that this thread sees."""
        values = local.values
        public = [block for block in list(self.public) if block.reaches(values[OWNER])]
        return [block for block in (*public, *values.get(self, ())) if block.is_open]

    def cell(self) -> "Block | Switch":
        """The object whose `shared` this thread reads and writes."""
        if not self.holders:
            return self
        if (own := self.own_block()) is not None:
            return own
        for block in reversed(list(self.public)):
            if block.reaches(local.values[OWNER]):
                return block
        self.meetings += len(self.holders) > (None in self.holders)
        return self

    def get(self) -> Any:
        return self.cell().shared if self.holders else self.shared

    def set(self, value: Any) -> None:
        self.cell().shared = value

    def take_over(self, value: Any, *, late: bool) -> None:
        self.shared = value

    def open(self, *, by_user: bool = False, value: Any = _NOTHING) -> Block:
        block = Block(self, self.get() if value is _NOTHING else value)
        block.resume()
        self.holders.add(block)
        if by_user and _surrounds_a_job():
            block.earlier = frozenset(threading.enumerate())
            self.public[block] = None
        return block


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
