"""Each thread keeps its slots' values, its open blocks and its job in one dict, `local.values`.
Autograd's threads would lose their caller's state if those were plain thread-locals, but one dict
can be copied and lent to them whole.
"""

import _thread
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from .jobs import MAIN, Job, job_of

Values = dict[object, Any]

# gevent replaces these with ones that are per greenlet. Torch's C++ state is per thread.
_gevent = sys.modules.get("gevent.monkey")
Local: Any = _gevent.get_original("_thread", "_local") if _gevent else _thread._local
get_ident: Callable[[], int] = (
    _gevent.get_original("_thread", "get_ident") if _gevent else _thread.get_ident
)

# Windows cannot fork.
at_fork: Callable[..., None] = getattr(os, "register_at_fork", lambda **handlers: None)

# The key of the Job that the thread is doing. A thread that is lent the values does the same job.
JOB = "job"
# The key, in an autograd thread's values, of the context variables that its caller had.
CALLERS_CONTEXT = "context"

# Asked when a thread has no dict yet. Each may answer with the values of a thread that it helps.
helper_lookups: list[Callable[[threading.Thread | None], Values | None]] = []


def this_thread() -> threading.Thread | None:
    """None if `threading` did not start it. current_thread() would register a dummy for good."""
    thread = threading._active.get(threading.get_ident())  # type: ignore[attr-defined]
    return None if isinstance(thread, threading._DummyThread) else thread


def known_threads() -> Iterator[threading.Thread]:
    """Those that `threading` has started. Its enumerate() takes a lock, which a finalizer or a fork
    handler must not want."""
    threads = threading._active.copy().values()  # type: ignore[attr-defined]
    return (thread for thread in threads if not isinstance(thread, threading._DummyThread))


class _FirstUse:
    def __get__(self, own: Any, owner: object = None) -> Values:
        thread = this_thread()
        for lookup in helper_lookups:
            if (values := lookup(thread)) is not None:
                return values
        values = vars(own).setdefault("unshared", {})
        if JOB not in values:
            values[JOB] = job_of(thread)
        # A thread of C++'s may be autograd's, and work for someone else next time.
        if thread is not None:
            own.values = values
        return values  # type: ignore[no-any-return]


# `local.values` always works, and after a Python thread's first use it runs no Python code.
local = type("_PerThread", (Local,), {"values": _FirstUse()})()


def current() -> Values:
    return local.values  # type: ignore[no-any-return]


def current_job() -> Job:
    return local.values[JOB]  # type: ignore[no-any-return]


def owner() -> threading.Thread | None:
    """The thread whose values this one has, which is usually itself."""
    return current_job().thread


def _become_main() -> None:
    current_job().become_main()
    local.values[JOB] = MAIN


# The child must not make its first use of `local` once its thread counts as the main one.
at_fork(before=current, after_in_child=_become_main)
