"""Who works for whom.

A job is a thread, or one task of a pool. It works for the job that started or submitted it, which
is its boss, and sees the boss's blocks, options and random stream unless it has its own. The main
thread is the last boss of every job. helpers.py makes the links.
"""

import threading
import weakref
from collections.abc import Iterator
from typing import Any

_POOLS = ("concurrent.futures.thread", "multiprocessing.pool", "anyio.")


def started_by(thread: threading.Thread | None) -> str:
    """The module that defines the thread's target, or else the thread's class."""
    return str(getattr(getattr(thread, "_target", None) or type(thread), "__module__", ""))


class Handovers:
    count = 0  # how many threads and tasks have been seen to start; it serves as a clock


class Job:
    """It refers to its thread weakly, because a subclass of Thread often owns a model."""

    is_task = False
    returned = False  # whether it is a task that is over
    stream: Any = None  # its own random stream, if it has one
    gpus: Any = None  # the GPUs' side of its streams, once it has seeded
    dtype: Any = None  # a default dtype that it has set, and could not make the process's
    taken = 0  # its number, once someone has gone on with its stream
    leaves: Any = None  # the stream that whoever takes this task's result goes on with

    def __init__(
        self, thread: threading.Thread | None, boss: "Job | None" = None, number: int = 0
    ) -> None:
        self._thread = None if thread is None else weakref.ref(thread)
        self.boss = boss
        self.number = number  # Handovers.count when it was handed over, or 0 if nobody saw that
        self.settled = number  # it continues no random stream of a job with this number or a lower
        self.blocks: dict[object, tuple[Any, ...]] = {}  # by switch, those that it was started in
        self.options: dict[int, Any] = {}  # what its thread has assigned, by id(config entry)

    @property
    def thread(self) -> threading.Thread | None:
        return None if self._thread is None else self._thread()

    def has_ended(self) -> bool:
        if self.returned or self._thread is None or self is MAIN:
            return self.returned
        thread = self._thread()
        return thread is None or (thread.ident is not None and not thread.is_alive())

    def is_on_a_pool(self, pools: tuple[str, ...] = _POOLS) -> bool:
        return started_by(self.thread).startswith(pools)

    def line(self) -> Iterator["Job"]:
        """This job, its boss, and so on up to the main thread."""
        job: Job | None = self
        while job is not None and job is not MAIN:
            yield job
            job = job.boss
        yield MAIN

    def shorten_line(self) -> None:
        """Merge bosses that have ended, so that a chain of Timers does not grow for ever."""
        for job in self.line():
            while job.boss and job.has_ended() and job.boss.has_ended():
                job.absorb(job.boss)
                job.boss = job.boss.boss

    def absorb(self, boss: "Job") -> None:
        self.options = boss.options | self.options
        if self.stream is None and boss.stream is not None:
            self.stream, self.number = boss.stream, boss.number

    def become_main(self) -> None:
        """In a forked child, the thread that forked is the main one, and keeps what it saw."""
        for boss in self.line():
            self.absorb(boss)
        MAIN._thread, MAIN.blocks = self._thread, self.blocks
        MAIN.options, MAIN.stream = self.options, self.stream


MAIN = Job(threading.main_thread())
# Each thread's current job, from its start or its first use of the package.
of_thread: "weakref.WeakKeyDictionary[threading.Thread, Job]" = weakref.WeakKeyDictionary()


def job_of(thread: threading.Thread | None) -> Job:
    if thread is None:
        return Job(None)
    return MAIN if thread is threading.main_thread() else of_thread.setdefault(thread, Job(thread))
