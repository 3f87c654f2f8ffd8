"""Answers whether another thread could be harmed, so that patches can leave torch alone when none
could.

Nearly every program has a second thread: a logger's writer, a metrics exporter, a debugger. A patch
that imitates torch must not act beside those, or each of its flaws would reach programs that have
no race. It asks `others_use_torch()`, which counts jobs that really overlap with this one: not a
task that has ended, nor a job that has been quiet since it handed this work over.

Some uses cannot be seen in advance, such as a random draw or a plain read of a model's attribute.
The patches for those must give stock's results even when they act, and ask `others_may_compute()`.
"""

import _thread
import sys
import threading
import weakref
from types import FrameType

from .helpers import listeners
from .jobs import MAIN, Clock, Job, has_stopped, name_of, of_thread
from .threads import at_fork, current_job, get_ident, known_threads

# These threads draw progress bars or move bytes. Each is known by its class or its name.
_NEVER_COMPUTE = ("tqdm.", "rich.", "tensorboard.", "tensorboardX.")
_NEVER_COMPUTE_NAMES = ("QueueFeederThread", "Inductor", "subproc_worker_timer")
# A function of these that waits runs none of the program's code before it returns.
_WAITING = ("threading", "queue", "selectors")
# Nor does one of these, unless its thread gets a new job.
_POOLS = ("concurrent.futures.thread", "multiprocessing.pool")

# The latest job that has used torch in each thread, by the id of the weak reference to the thread.
_users: dict[int, Job] = {}
# What some thread has changed for real, and must be kept from a thread that now turns to torch.
# While this is not empty, the listeners hear of every use, and not only of a job's first.
awaiting_newcomers: set[object] = set()
_lost_in_a_fork = 0


def note_use() -> None:
    """This thread builds, calls, reads out or writes to a module, seeds, draws or compiles."""
    job = current_job()
    if not job.uses_torch:
        if (thread := job.thread) is not None:
            if (key := id(weakref.ref(thread))) not in _users:
                running_users()  # which drops those that have ended
            _users[key] = job
        job.used_torch_at, job.uses_torch = Clock.now, True
    elif not awaiting_newcomers:
        return
    for listener in listeners:
        listener.uses_torch()


def running_users() -> list[Job]:
    """The jobs that have used torch, and have not ended."""
    found = []
    for key, job in _users.copy().items():
        if not job.has_ended():
            found.append(job)
        elif (thread := job.thread) is None or has_stopped(thread):
            _users.pop(key, None)
    return found


def runs_beside(other: Job) -> bool:
    """Whether that job is another thread's, has not ended, and is not waiting for this one."""
    job, thread = current_job(), other.thread
    if thread is None or thread is job.thread or other.has_ended():
        return False
    awaited = other.waits_for
    return awaited is None or not any(awaited in (j.thread, j.number) for j in job.lineage())


def overlaps(other: Job) -> bool:
    """Whether that job runs beside this one, and has used torch since it handed this work over."""
    if not runs_beside(other):
        return False
    lineage = list(current_job().lineage())
    if other not in lineage[1:]:
        return True
    return other.used_torch_at >= lineage[lineage.index(other) - 1].number


def others_use_torch() -> bool:
    return any(map(overlaps, running_users()))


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


def waits_of_others() -> set[object]:
    """If two answers are equal, no other thread has run any of the program's code in between."""
    threads = {vars(thread)["_ident"]: thread for thread in known_threads()}
    frames, found = sys._current_frames(), set[object]()
    del frames[get_ident()]
    for ident, frame in frames.items():
        thread = threads.get(ident)
        if thread is None or not _never_computes(thread):
            found.add(object() if thread is None else (_call_in(frame), of_thread.get(thread)))
    return found


def _call_in(frame: FrameType) -> object:
    """What stands for a call that waits. The frame itself would keep its callers' tensors alive,
    and its id could come again with the next call, unless it lasts as long as a pool's worker."""
    module = frame.f_globals.get("__name__")
    if module in _WAITING:
        return frame.f_locals.setdefault("_fxtl_call", object())
    return id(frame) if module in _POOLS else object()


def _never_computes(thread: threading.Thread) -> bool:
    name = name_of(thread)
    return (
        type(thread).__module__.startswith(_NEVER_COMPUTE)
        or name.startswith(_NEVER_COMPUTE_NAMES)
        or name.endswith("(_pin_memory_loop)")
    )


def _forget_others() -> None:
    global _lost_in_a_fork
    _lost_in_a_fork = _thread._count()  # Python goes on counting the parent's threads
    _users.clear()
    MAIN.uses_torch, MAIN.waits_for = False, None


at_fork(after_in_child=_forget_others)
