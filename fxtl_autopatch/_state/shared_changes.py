"""Some changes cannot be kept to one thread, and must stay for as long as any thread wants them.
Here the first thread makes such a change, and the last one takes it back.

PyTorch saves, changes and restores. When two threads overlap and leave in the order they came, the
first restores too early and the second restores the first one's change, for good.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

from .mutex import Mutex
from .threads import at_fork, get_ident

# A change is what makes it and what takes it back. Preparing one must itself change nothing.
Change = tuple[Callable[[], object], Callable[[], object]]

# Held for bookkeeping only, never while user code runs.
lock = Mutex()
_held: dict[Hashable, tuple[dict[object, int], Callable[[], object]]] = {}
_INHERITED = object()
_OUTSIDE_THE_DICT = ("__class__", "__defaults__")


def hold(key: Hashable, holder: object, prepare: Callable[[], Change]) -> None:
    """Make the change unless it is made already. Holding twice is the same as holding once."""
    with lock:
        if key in _held:
            _held[key][0][holder] = get_ident()
        else:
            make, take_back = prepare()
            _held[key] = {holder: get_ident()}, take_back
            try:
                make()
            except Exception:
                del _held[key]
                raise


def release(key: Hashable, holder: object) -> None:
    with lock:
        if key in _held:
            holders, take_back = _held[key]
            holders.pop(holder, None)
            if not holders:
                del _held[key]
                take_back()


def assignment(owner: object, name: str, value: object) -> Change:
    """Taking it back leaves alone a wrapper that someone else has put on top meanwhile."""

    def stored() -> object:
        return (
            getattr(owner, name) if name in _OUTSIDE_THE_DICT else vars(owner).get(name, _INHERITED)
        )

    before = stored()

    def take_back() -> None:
        if stored() is value and before is _INHERITED:
            delattr(owner, name)
        elif stored() is value:
            setattr(owner, name, before)

    return partial(setattr, owner, name, value), take_back


def together(*changes: Change) -> Change:
    return lambda: [make() for make, _ in changes], lambda: [undo() for _, undo in changes[::-1]]


@contextmanager
def holding(key: Hashable, prepare: Callable[[], Change]) -> Iterator[None]:
    holder = object()
    try:
        hold(key, holder, prepare)
        yield
    finally:
        release(key, holder)


def shared_context(
    key: Hashable, make: Callable[[], AbstractContextManager[object]]
) -> AbstractContextManager[None]:
    """The first thread in enters `make()`, and the last one out leaves it."""

    def prepare() -> Change:
        context = make()
        return context.__enter__, lambda: context.__exit__(None, None, None)

    return holding(key, prepare)


def _release_vanished_threads() -> None:
    """The parent takes no lock for a fork. Other libraries hold theirs across one, in an order that
    nobody controls."""
    global lock
    lock = Mutex()
    for key, (holders, _) in reversed(list(_held.items())):
        for holder, thread in list(holders.items()):
            if thread != get_ident():
                release(key, holder)


at_fork(after_in_child=_release_vanished_threads)
