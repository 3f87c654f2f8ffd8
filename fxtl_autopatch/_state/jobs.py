"""Records who works for whom, so that a helper can see the state of the thread that it helps.

Once state is kept for each thread, a program that hands part of its work to another thread would
lose its settings and its seed there. So every thread, and every task of a pool, is a Job with a
parent: the job that started or submitted it. The main thread is the last parent of all jobs.

A Job is the one way in which a helper inherits. It holds the `with` blocks that were open when it
was handed over, and it looks up anything else in its parents. `helpers.py` makes the links.
"""

import threading
import weakref
from collections.abc import Iterator
from typing import Any


class Clock:
    """Puts events in order. It moves when a thread or a task is handed over, at each seed, and
    when the program sets the default dtype or every GPU's state."""

    now = 0

    @staticmethod
    def tick() -> int:
        Clock.now = now = Clock.now + 1
        return now


def has_stopped(thread: threading.Thread) -> bool:
    """Whether it has run to its end. A subclass may use `is_alive` and `ident` for other things."""
    module: Any = threading
    ident = vars(thread).get("_ident")
    return not (ident is None or thread in module._limbo or module._active.get(ident) is thread)


def name_of(thread: threading.Thread | None) -> str:
    return str(getattr(thread, "_name", "unnamed"))


class Job:
    """A thread, or one task of a pool."""

    is_task = False
    is_over = False  # for a task; whether a thread is over is asked of the thread
    uses_torch = False  # whether it has done so since it last handed work over
    used_torch_at = -1  # the time at which `uses_torch` last became true
    has_helpers = False
    waits_for: object = None  # the Thread that it is joining, or the number of the task it awaits
    was_awaited = False  # whether some job has joined it, or taken its result
    # The time of its latest random draw or seed. A helper starts with its parent's.
    drew_at = -1
    observers: tuple[Any, ...] = ()  # those that follow its random draws; see `_random/`
    # If it has seeded: the number of a seeded helper that has ended, and that helper's streams.
    streams_for_helpers: tuple[int, dict[str | int, Any]] = (0, {})
    # With the patch thread_seeds, its worker's streams, while this task draws in a recompute.
    streams_set_aside: dict[str | int, Any] | None = None
    first_dtype: Any = None  # the default dtype that it had before it first set one
    set_dtype_at = -1  # the time at which it last set the default dtype
    imitated_dtype: Any = None  # one that it has set and has had to imitate, for whoever joins it

    def __init__(
        self, thread: threading.Thread | None, parent: "Job | None" = None, number: int = 0
    ) -> None:
        # Weakly, because a subclass of Thread often owns a model.
        self._thread = None if thread is None else weakref.ref(thread)
        self.parent = parent
        self.number = number  # the time at which it was handed over, or 0 if nobody saw that
        self.blocks: dict[object, tuple[Any, ...]] = {}  # by switch, those that it was started in
        # What it has set for good, which its helpers see too.
        self.streams: dict[str | int, Any] = {}  # of random numbers, by device
        self.set_for_all_at: dict[int, int] = {}  # by GPU, when its `set_rng_state_all` reached all
        self.options: dict[int, tuple[Any, ...]] = {}  # assignments to torch's config, by entry id
        self.variables: dict[str, str] = {}  # what a library has put into `os.environ`

    @property
    def thread(self) -> threading.Thread | None:
        return None if self._thread is None else self._thread()

    def has_ended(self) -> bool:
        if self.is_over or self._thread is None or self is MAIN:
            return self.is_over
        thread = self._thread()
        return thread is None or has_stopped(thread)

    def lineage(self) -> Iterator["Job"]:
        """This job, its parent, and so on up to the main thread."""
        job: Job | None = self
        while job is not None and job is not MAIN:
            yield job
            job = job.parent
        yield MAIN

    def merge_ended_parents(self) -> None:
        """Merge parents that have ended, or a Timer that starts the next Timer would make the
        lineage grow for ever. Other threads may be walking it, so those parents are left as they
        are, and a new job that says the same takes their place."""
        for job in self.lineage():
            while (parent := job.parent) and (older := parent.parent) and parent.has_ended():
                if not older.has_ended():
                    break
                merged = Job(None, older.parent, parent.number)
                merged.is_over = True
                merged._take_settings(older, parent)
                job.parent = merged

    def _take_settings(self, *jobs: "Job") -> None:
        for job in jobs:
            self.streams |= job.streams
            self.options |= job.options
            self.variables |= job.variables

    def become_main(self) -> None:
        """In a forked child, the thread that forked is the main one, and keeps what it saw."""
        MAIN._take_settings(*reversed(list(self.lineage())))
        MAIN._thread, MAIN.blocks, MAIN.observers = self._thread, self.blocks, self.observers


MAIN = Job(threading.main_thread())
# Each thread's current job. A pool's worker keeps its last task until the next one begins, so the
# task's done-callbacks work for that task.
of_thread: "weakref.WeakKeyDictionary[threading.Thread, Job]" = weakref.WeakKeyDictionary()


def job_of(thread: threading.Thread | None) -> Job:
    if thread is None:
        return Job(None)
    return MAIN if thread is threading.main_thread() else of_thread.setdefault(thread, Job(thread))
