"""Sees threads start and tasks being submitted, and makes each a helper of the job that did so.

Python has no hook for that, so a few methods of the standard library get a call-through wrapper,
for as long as some block, assignment or seed needs it. Autograd's and Inductor's threads, and the
helpers of a user's trace, take part in torch's own work. They are lent all of a thread's values.
"""

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from . import jobs, shared_changes
from .jobs import Handovers, Job
from .slots import Slot, discard
from .threads import JOB, Values, current_job, get_ident, local, using

Method = Callable[..., Any]

# Each adds to the dict the blocks that a helper of this thread is to see.
block_sources: list[Callable[[dict[object, tuple[Any, ...]]], None]] = []
# Something with a `joined()` context manager, in which this thread's tasks are to run.
lender = Slot(None)
# A function that makes a context manager, in which this thread's helpers are to run.
surroundings = Slot(None)
# Each is called with a helper that this thread has joined, or whose result it has taken.
after_waiting: list[Callable[[Job], None]] = []


class Listener:
    """Is told what helpers do. The random streams put one of their own in `listener`."""

    def handing_over(self) -> None:
        """This thread is about to start a thread or submit a task."""

    def task_begins(self, task: Job, previous: Job) -> None:
        """`previous` is the job that the worker had until now."""

    def task_ends(self, task: Job, following: Job, *, only_worker: bool) -> None:
        """`following` is the job that the worker has from now on."""

    def waited_for(self, helper: Job) -> None:
        """This thread has joined the helper, or taken its result."""


listener = Listener()


def _waited_for(helper: Job) -> None:
    listener.waited_for(helper)
    for function in after_waiting:
        function(helper)


@contextmanager
def lent(values: Values) -> Iterator[None]:
    """Work with a helper's copy of another thread's values."""
    try:
        with using(values):
            yield
    finally:
        discard(values)


class Handover:
    """What a job passes to a thread that it starts or a task that it submits."""

    def __init__(self, *, only_worker: bool = False) -> None:
        listener.handing_over()
        self.boss, self.lender, self.thread_id = current_job(), lender.get(), get_ident()
        self.surroundings = surroundings.get()
        self.boss.shorten_line()
        Handovers.count += 1
        self.number, self.settled = Handovers.count, self.boss.settled
        self.only_worker = only_worker
        self.blocks: dict[object, tuple[Any, ...]] = {}
        for add_blocks in block_sources:
            add_blocks(self.blocks)
        self.task: Job | None = None  # the latest, if the function is called more than once

    def job_on(self, thread: threading.Thread | None) -> Job:
        job = Job(thread, self.boss, self.number)
        job.blocks = self.blocks
        return job

    def run(self, function: Method, /, *args: Any, **kwargs: Any) -> Any:
        if get_ident() == self.thread_id and not current_job().is_on_a_pool():
            return function(*args, **kwargs)  # a greenlet, which shares its thread's state
        previous = current_job()
        task = self.task = self.job_on(previous.thread)
        task.is_task, task.settled = True, self.settled
        try:
            _switch_to(task)
            listener.task_begins(task, previous)
            task.settled = self.number
            if self.lender is None and self.surroundings is None:
                return function(*args, **kwargs)
            joined = self.lender.joined() if self.lender else nullcontext()
            with joined, (self.surroundings or nullcontext)():
                return function(*args, **kwargs)
        finally:
            _end_task(task, only_worker=self.only_worker)

    def taken(self) -> None:
        if self.task is not None and self.task.returned:
            _waited_for(self.task)


def _switch_to(job: Job) -> None:
    job.options = current_job().options  # torch keeps an assignment for the thread, not the task
    local.values[JOB] = job
    if (thread := job.thread) is not None:
        jobs.of_thread[thread] = job


def _end_task(task: Job, *, only_worker: bool) -> None:
    following = Job(task.thread, task.boss, task.number)
    listener.task_ends(task, following, only_worker=only_worker)
    task.returned = True
    _switch_to(following)


# For each future or other pending result, what to call when someone takes it.
_pending: "weakref.WeakKeyDictionary[Any, Callable[[], None]]" = weakref.WeakKeyDictionary()


def _start(stock: Method) -> Method:
    def start(thread: threading.Thread, /, *args: Any, **kwargs: Any) -> Any:
        for wrappers in (SUBMITS, WAITS):
            wrappers.cover_new_modules()  # a pool starts threads before it runs anything
        if thread.ident is None:
            handover = Handover()
            job = jobs.of_thread[thread] = handover.job_on(thread)
            if handover.surroundings and not job.is_on_a_pool():
                _surround_run(thread, handover.surroundings)
        return stock(thread, *args, **kwargs)

    return start


def _surround_run(thread: threading.Thread, context: Method) -> None:
    stock = thread.run

    def run() -> None:
        take_back()
        with context():
            stock()

    make, take_back = shared_changes.assignment(thread, "run", run)
    make()


def _join(stock: Method) -> Method:
    def join(thread: threading.Thread, /, *args: Any, **kwargs: Any) -> Any:
        result = stock(thread, *args, **kwargs)
        if (job := jobs.of_thread.get(thread)) is not None and job.has_ended():
            _waited_for(job)
        return result

    return join


def _submit(stock: Method) -> Method:
    def submit(pool: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not args and "func" in kwargs and hasattr(pool, "apply_async"):
            args = (kwargs.pop("func"),)
        interpreters = sys.modules.get("concurrent.futures.interpreter")  # these pickle their tasks
        if not args or isinstance(pool, getattr(interpreters, "InterpreterPoolExecutor", ())):
            return stock(pool, *args, **kwargs)
        workers = getattr(pool, "_max_workers", None) or getattr(pool, "_processes", None)
        handover = Handover(only_worker=workers == 1)
        result = stock(pool, functools.partial(handover.run, args[0]), *args[1:], **kwargs)
        if result is not None:
            _pending[result] = handover.taken
        return result

    return submit


def _run_sync(stock: Method) -> Method:
    async def run_sync(backend: Any, function: Method, /, *args: Any, **kwargs: Any) -> Any:
        handover = Handover()
        try:
            return await stock(backend, functools.partial(handover.run, function), *args, **kwargs)
        finally:
            handover.taken()

    return run_sync


def _take(stock: Method) -> Method:
    def take(pending: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return stock(pending, *args, **kwargs)
        finally:
            if taken := _pending.get(pending):
                taken()
            del pending  # a traceback must not make a cycle with the future that holds it

    return take


def _finish_unseen(stock: Method) -> Method:
    """A task that was submitted before the wrappers came ends when its future is completed."""

    def finish(future: Any, /, *args: Any, **kwargs: Any) -> Any:
        job = current_job()
        unseen = job.stream and not job.is_task and future not in _pending
        if unseen and job.is_on_a_pool(("concurrent.futures.thread",)):
            _end_task(job, only_worker=True)
            _pending.setdefault(future, lambda: _waited_for(job))
        return stock(future, *args, **kwargs)

    return finish


def _ready(stock: Method) -> Method:
    """ThreadPool's get() asks this after it has waited, even if it began before the wrappers."""

    def ready(result: Any) -> Any:
        if not (answer := stock(result)):
            return answer
        if taken := _pending.get(result):
            taken()
        elif not result._cache.keys() - {result._job}:  # the pool has no other work
            for job in map(jobs.of_thread.get, threading.enumerate()):
                if job and not job.is_task and job.is_on_a_pool(("multiprocessing.pool",)):
                    _waited_for(job)
        return answer

    return ready


class Wrappers:
    """Wrappers on methods that are named as "module:Class.method". No module is imported."""

    def __init__(self, makers: dict[str, Callable[[Method], Method]]) -> None:
        self.makers = makers
        self._take_back: dict[str, Callable[[], object]] | None = None

    def hold(self, holder: object) -> None:
        shared_changes.hold(self, holder, lambda: (self._put_in, self._take_out))
        self.cover_new_modules()

    def release(self, holder: object) -> None:
        shared_changes.release(self, holder)

    def names(self) -> list[str]:
        return [name.replace(":", ".") for name in self.makers]

    def _put_in(self) -> None:
        self._take_back = {}

    def _take_out(self) -> None:
        in_place, self._take_back = self._take_back or {}, None
        for take_back in in_place.values():
            take_back()

    def cover_new_modules(self) -> None:
        for name in self.makers:
            module, _, path = name.partition(":")
            if name not in (self._take_back or ()) and module in sys.modules:
                self._wrap(name, sys.modules[module], *path.split("."))

    def _wrap(self, name: str, module: object, kind: str, method: str) -> None:
        bases: Any = getattr(getattr(module, kind, None), "__mro__", ())
        stock: Any = next((vars(base)[method] for base in bases if method in vars(base)), None)
        if not hasattr(type(stock), "__get__"):  # a mock, or the module is still being imported
            return
        function = stock.__func__ if type(stock) is classmethod else stock.__get__(None, bases[0])
        wrapper: Any = functools.wraps(function)(self.makers[name](function))
        wrapper = classmethod(wrapper) if type(stock) is classmethod else wrapper
        with shared_changes.lock:
            if self._take_back is not None and name not in self._take_back:
                make, self._take_back[name] = shared_changes.assignment(bases[0], method, wrapper)
                make()


_POOL_METHODS = ("apply_async", "_map_async", "imap", "imap_unordered")
STARTS = Wrappers({"threading:Thread.start": _start})
SUBMITS = Wrappers(
    {
        "concurrent.futures.thread:ThreadPoolExecutor.submit": _submit,
        **{f"multiprocessing.pool:ThreadPool.{method}": _submit for method in _POOL_METHODS},
        "anyio._backends._asyncio:AsyncIOBackend.run_sync_in_worker_thread": _run_sync,
    }
)
WAITS = Wrappers(
    {
        "threading:Thread.join": _join,
        "concurrent.futures._base:Future.result": _take,
        "concurrent.futures._base:Future.exception": _take,
        "concurrent.futures._base:Future.set_result": _finish_unseen,
        "concurrent.futures._base:Future.set_exception": _finish_unseen,
        "multiprocessing.pool:ApplyResult.ready": _ready,
        "multiprocessing.pool:IMapIterator.__next__": _take,
    }
)


FOR_GOOD = "for good"  # a holder that never lets go
_for_good = False


def follow_helpers(holder: object) -> None:
    """Once FOR_GOOD holds the wrappers, this takes no lock and costs next to nothing."""
    global _for_good
    if not _for_good:
        STARTS.hold(holder)
        SUBMITS.hold(holder)
        _for_good = _for_good or holder is FOR_GOOD


def stop_following(holder: object) -> None:
    if shared_changes.is_held_by(STARTS, holder):
        SUBMITS.release(holder)
        STARTS.release(holder)
