"""Answers whether another thread could be harmed, so that patches can sleep when none could.

Nearly every program has a second thread: a logger's writer, a metrics exporter, a debugger. A patch
that imitates torch must not wake for those, or each of its flaws would reach programs that have no
race. It asks `others_use_torch()`.

Some uses cannot be seen in advance, such as a random draw or a plain read of a model's attribute.
The patches for those give stock's results whether awake or asleep, and ask `others_may_compute()`.
"""

import _thread
import os
import threading
import weakref

from .helpers import listeners
from .jobs import MAIN, job_of
from .threads import current_job, known_threads

# These threads draw progress bars or move bytes. Each is known by its class or its name.
_NEVER_COMPUTE = ("tqdm.", "rich.", "tensorboard.", "tensorboardX.")
_NEVER_COMPUTE_NAMES = ("QueueFeederThread", "Inductor", "subproc_worker_timer")

_users: "weakref.WeakKeyDictionary[threading.Thread, None]" = weakref.WeakKeyDictionary()
# What some thread has changed for real, and must be kept from a thread that now turns to torch.
# While this is not empty, the listeners hear of every use, and not only of a job's first.
stretches: set[object] = set()
_lost_in_a_fork = 0


def note_use() -> None:
    """This thread builds, calls, reads out or writes to a module, seeds, draws or compiles."""
    job = current_job()
    if not job.uses_torch:
        if (thread := job.thread) is not None:
            _users[thread] = None
        job.uses_torch = True
    elif not stretches:
        return
    for listener in listeners:
        listener.uses_torch()


def is_at_work(thread: threading.Thread | None) -> bool:
    """Whether that is another thread, which lives and is not waiting for this one."""
    job = current_job()
    if thread is None or thread is job.thread or not thread.is_alive():
        return False
    awaited = job_of(thread).waits_for
    return awaited is None or not any(awaited in (j.thread, j.number) for j in job.line())


def others_use_torch() -> bool:
    """Whether another thread has used torch, and may do so now."""
    return any(is_at_work(reference()) for reference in _users.keyrefs())


def others_may_compute() -> bool:
    """Whether another thread lives, apart from those that are known never to compute."""
    if current_job() is not MAIN:
        return True
    if not (count := _thread._count() - _lost_in_a_fork):
        return False
    for thread in known_threads():
        if thread is not MAIN.thread:
            if not _never_computes(thread):
                return True
            count -= 1
    return count > 0  # a thread that `threading` did not start


def _never_computes(thread: threading.Thread) -> bool:
    return (
        type(thread).__module__.startswith(_NEVER_COMPUTE)
        or thread.name.startswith(_NEVER_COMPUTE_NAMES)
        or thread.name.endswith("(_pin_memory_loop)")
    )


def _forget_others() -> None:
    global _lost_in_a_fork
    _lost_in_a_fork = _thread._count()  # Python goes on counting the parent's threads
    _users.clear()
    MAIN.uses_torch, MAIN.waits_for = False, None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_others)
