"""Without this, a thread that is handed part of a job would lose that job's settings and seed.

The other patches keep state apart for each thread. They must therefore know who works for whom, and
which threads use torch at all, and Python has no hook for either. Now the public methods that start
a thread, submit a task and wait for one have wrappers that record it. A few methods of nn.Module
say that their thread uses torch.
"""

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from types import GeneratorType
from typing import Any

from fxtl_autopatch._errors import NotNeeded, RaceWarning, warn
from fxtl_autopatch._rewrite.edits import prologue
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state import company, helpers, shared_changes
from fxtl_autopatch._state.jobs import Job, has_stopped, of_thread
from fxtl_autopatch._state.threads import JOB, current_job, local

PATCH = Patch("a helper losing the state of the thread that it works for", needs=())

Method = Callable[..., Any]


def _safely(bookkeeping: Method, *args: Any) -> Any:
    """The wrapped call goes on whatever happens in the package's own code."""
    try:
        return bookkeeping(*args)
    except RaceWarning:  # which FXTL_RACES=raise has asked for
        raise
    except Exception as error:
        warn(f"cannot keep track of a thread, which goes on as nobody's helper: {error!r}")


def _surroundings(helper: Job | None) -> Any:
    wanted = helper is not None and helpers.around_helpers in helper.blocks
    return (wanted and _safely(helpers.surroundings, helper)) or nullcontext()


class _Submission:
    """A function that has been given to a pool. Each call of it runs as a job of its own."""

    def __init__(self, function: Method) -> None:
        self._function: Any = function
        self._submitter, self.pattern = current_job(), helpers.hand_over(None)
        self.finished: list[Job] = []  # the latest call that has ended, until someone takes it

    def for_the_pool(self) -> Method:
        """The function's future keeps this object, and must not keep the function alive."""
        function, self._function = self._function, None
        return functools.partial(self._run, function)

    def _run(self, function: Method, /, *args: Any, **kwargs: Any) -> Any:
        if current_job() is self._submitter and not self._submitter.is_task:
            return function(*args, **kwargs)  # a greenlet, which shares its thread's state
        task = _safely(helpers.begin_task, self.pattern)
        try:
            with _surroundings(task):
                return function(*args, **kwargs)
        finally:
            if task is not None:
                self.finished = [task]
                _safely(helpers.end_task, task)

    def wait(self, take: Method, /, *args: Any, **kwargs: Any) -> Any:
        """Call a function that waits for a result of this one's."""
        try:
            return _waiting(self.pattern.number, take, *args, **kwargs)
        finally:
            del args  # as in _waiting
            self.taken()

    def taken(self) -> None:
        if current_job() in self.finished:  # a done-callback, which still works for the task
            return
        finished, self.finished = self.finished, []
        for task in finished:
            _safely(helpers.waited_for, task)


# The attribute in which a future, or other pending result, keeps its _Submission. A weak dictionary
# would run Python code whenever a future is freed, and Python drops a Ctrl-C that lands there.
_SUBMISSION = "_fxtl_submission"


def _waiting(awaited: object, wait: Method, /, *args: Any, **kwargs: Any) -> Any:
    job = current_job()
    outer = job.waits_for
    try:
        job.waits_for = awaited
        return wait(*args, **kwargs)
    finally:
        job.waits_for = outer
        del args  # a traceback must not make a cycle with the future that holds it


def _start(stock: Method, thread: Any, /, *args: Any, **kwargs: Any) -> Any:
    _safely(_adopt, thread)
    return stock(thread, *args, **kwargs)


def _adopt(thread: Any) -> None:
    if vars(thread).get("_ident") is not None:  # it has been started before, which is an error
        return
    job = of_thread[thread] = helpers.hand_over(thread)
    if helpers.around_helpers in job.blocks:
        stock = thread.run

        def run() -> None:
            take_back()
            with _surroundings(job):
                stock()

        make, take_back = shared_changes.assignment(thread, "run", run)
        make()


def _join(stock: Method, thread: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = _waiting(thread, stock, thread, *args, **kwargs)
    _safely(_joined, thread)
    return result


def _joined(thread: threading.Thread) -> None:
    if has_stopped(thread) and (job := of_thread.get(thread)) is not None:
        helpers.waited_for(job)


def _submit(stock: Method, pool: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For the methods that return at once, with something that will give the result."""
    interpreters = sys.modules.get("concurrent.futures.interpreter")  # these pickle their tasks
    if isinstance(pool, getattr(interpreters, "InterpreterPoolExecutor", ())):
        return stock(pool, *args, **kwargs)
    if not args or (submission := _safely(_Submission, args[0])) is None:
        return stock(pool, *args, **kwargs)
    pending = stock(pool, submission.for_the_pool(), *args[1:], **kwargs)
    if type(pending) is GeneratorType:  # from `imap` with a chunk size
        return _taking_each(pending, submission)
    if hasattr(pending, "__dict__"):
        _safely(setattr, pending, _SUBMISSION, submission)
    return pending


def _taking_each(results: Iterator[Any], submission: _Submission) -> Iterator[Any]:
    end = object()
    while (result := submission.wait(next, results, end)) is not end:
        yield result


def _submit_func(stock: Method, pool: Any, /, func: Any, *args: Any, **kwargs: Any) -> Any:
    """ThreadPool's methods take their function by name too."""
    return _submit(stock, pool, func, *args, **kwargs)


def _map(stock: Method, pool: Any, /, func: Any, *args: Any, **kwargs: Any) -> Any:
    """For the methods that submit and then wait."""
    if (submission := _safely(_Submission, func)) is None:
        return stock(pool, func, *args, **kwargs)
    return submission.wait(stock, pool, submission.for_the_pool(), *args, **kwargs)


def _take(stock: Method, pending: Any, /, *args: Any, **kwargs: Any) -> Any:
    submission = _safely(getattr, pending, _SUBMISSION, None)
    try:
        if submission is None:
            return stock(pending, *args, **kwargs)
        return submission.wait(stock, pending, *args, **kwargs)
    finally:
        del pending  # as in _waiting


def _wrap_future(stock: Method, /, future: Any, *args: Any, **kwargs: Any) -> Any:
    """From Python 3.15, asyncio takes a pool's result without calling `Future.result`."""
    awaitable = stock(future, *args, **kwargs)
    if (submission := _safely(getattr, future, _SUBMISSION, None)) is not None:
        if awaitable.done():  # `await` will then go on at once, before any callback has run
            submission.taken()
        else:
            awaitable.add_done_callback(lambda _: submission.taken())
    return awaitable


def _wrap(target: Target, wrapper: Method, *paths: str) -> None:
    def around(stock: Method) -> Method:
        @functools.wraps(stock)
        def method(*args: Any, **kwargs: Any) -> Any:
            try:
                return wrapper(stock, *args, **kwargs)
            finally:
                del args  # as in _waiting

        return method

    for path in paths:
        target.wrap_method(path, around)


@PATCH.step("concurrent.futures.thread")
def executors(target: Target) -> None:
    _wrap(target, _submit, "ThreadPoolExecutor.submit")
    _wrap(target.other("concurrent.futures"), _take, "Future.result", "Future.exception")


@PATCH.step("multiprocessing.pool")
def pools(target: Target) -> None:
    submitting = ("apply_async", "map_async", "starmap_async", "imap", "imap_unordered")
    _wrap(target, _submit_func, *(f"ThreadPool.{method}" for method in submitting))
    _wrap(target, _map, "ThreadPool.map", "ThreadPool.starmap")
    _wrap(target, _take, "AsyncResult.get", "IMapIterator.next", "IMapIterator.__next__")


@PATCH.step("asyncio")
def event_loops(target: Target) -> None:
    if sys.version_info < (3, 15):
        raise NotNeeded("asyncio calls Future.result")
    _wrap(target, _wrap_future, "wrap_future", "futures.wrap_future")


@PATCH.step("anyio.to_thread")
def anyio(target: Target) -> None:
    def around(stock: Method) -> Method:
        @functools.wraps(stock)
        async def run_sync(func: Method, *args: Any, **kwargs: Any) -> Any:
            if (submission := _safely(_Submission, func)) is None:
                return await stock(func, *args, **kwargs)
            try:
                return await stock(submission.for_the_pool(), *args, **kwargs)
            finally:
                submission.taken()

        return run_sync

    target.replace("run_sync", around)


# Dynamo folds the first test, and so sees and guards on nothing but torch's own names.
_NOTE_USE = f"""
if not torch.compiler.is_dynamo_compiling():
    if _fxtl_awaiting_newcomers or not _fxtl_local.values[{JOB!r}].uses_torch:
        _fxtl_note_use()
"""
_USES = ("__init__", "_call_impl", "named_modules", "named_children", "_save_to_state_dict")


@PATCH.step("torch")
def modules(target: Target) -> None:
    target.get("compiler.is_dynamo_compiling")  # which the prologue calls
    _wrap(threads := target.other("threading"), _start, "Thread.start")
    _wrap(threads, _join, "Thread.join")
    home = target.other("torch.nn.modules.module")
    home.provide(
        awaiting_newcomers=company.awaiting_newcomers, local=local, note_use=company.note_use
    )
    for method in _USES:
        home.edit(f"Module.{method}", prologue(_NOTE_USE))


@PATCH.step("torch._dynamo.eval_frame")
def compiled_calls(target: Target) -> None:
    """Every compiled call passes through this function, from the first torch that has it."""
    target.only_with("_callback_from_stance", since=(2, 6))
    edit = prologue("if _fxtl_awaiting_newcomers: _fxtl_note_use()")
    target.edit(
        "_callback_from_stance",
        edit,
        awaiting_newcomers=company.awaiting_newcomers,
        note_use=company.note_use,
    )
