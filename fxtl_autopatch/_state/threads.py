"""The dict in which each thread keeps its values."""

import _thread
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

Values = dict[object, Any]

# gevent replaces these with ones that are per greenlet. Torch's C++ state is per thread.
_gevent = sys.modules.get("gevent.monkey")
Local: Any = _gevent.get_original("_thread", "_local") if _gevent else _thread._local
get_ident: Callable[[], int] = (
    _gevent.get_original("_thread", "get_ident") if _gevent else _thread.get_ident
)

# The key of the Thread that the values belong to. A helper's copy of them keeps it.
OWNER = "owner"
# The key, in an autograd thread's values, of the context variables that its caller had.
CALLERS_CONTEXT = "context"

# Asked when a thread has no dict yet. Each may answer with the values of a thread that it helps.
helper_lookups: list[Callable[[threading.Thread | None], Values | None]] = []


def this_thread() -> threading.Thread | None:
    """None if `threading` did not start it. current_thread() would register a dummy for good."""
    thread = threading._active.get(threading.get_ident())  # type: ignore[attr-defined]
    return None if isinstance(thread, threading._DummyThread) else thread


class _FirstUse:
    def __get__(self, own: Any, owner: object = None) -> Values:
        thread = this_thread()
        for lookup in helper_lookups:
            if (values := lookup(thread)) is not None:
                return values
        values = vars(own).setdefault("unshared", {OWNER: thread})
        # A thread of C++'s may be autograd's, and work for someone else next time.
        if thread is not None:
            own.values = values
        return values  # type: ignore[no-any-return]


# `local.values` always works, and after a Python thread's first use it runs no Python code.
local = type("_PerThread", (Local,), {"values": _FirstUse()})()


def current() -> Values:
    return local.values  # type: ignore[no-any-return]


def owner() -> threading.Thread | None:
    """The thread that this one is working for, which is usually itself."""
    return local.values[OWNER]  # type: ignore[no-any-return]


@contextmanager
def using(values: Values) -> Iterator[None]:
    """Give this thread these values, in place of its own."""
    own = vars(local).get("values")
    try:
        local.values = values
        yield
    finally:
        if own is None:
            del local.values
        else:
            local.values = own
