"""Makes a new thread or task a helper of the job that starts it, and tells the patches that ask.

The patch `thread_tracking` wraps the methods that start, submit and wait, and calls in here.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from .blocks import Switch, blocks_for_helper
from .jobs import MAIN, Clock, Job, of_thread
from .slots import discard
from .threads import JOB, Values, current_job, local


class Listener:
    """Is told what threads do. Each method is called in the thread that acts."""

    def handing_over(self, helper: Job) -> None:
        """This thread is about to start the helper, or to submit it."""

    def task_begins(self, task: Job, previous: Job) -> None:
        """`previous` is the job that this worker had until now."""

    def task_ends(self, task: Job) -> None:
        """The task's function has returned or raised."""

    def waited_for(self, helper: Job) -> None:
        """This thread has joined the helper, or taken its result."""

    def uses_torch(self) -> None:
        """This job turns to torch, or uses it while `company.awaiting_newcomers` is not empty."""


listeners: list[Listener] = []
# Functions that are given a helper, and make a context manager for it to run in.
around_helpers = Switch(())


def running_helpers_in(context: Callable[[Job], Any]) -> Any:
    """Open a block whose helpers run inside `context(the helper)`, and return that block."""
    return around_helpers.open(value=(*around_helpers.get(), context), for_helpers=True)


def hand_over(thread: threading.Thread | None) -> Job:
    """The job of a thread that is about to start. With None, the pattern of a pool's tasks."""
    parent = current_job()
    parent.merge_ended_parents()
    helper = Job(thread, parent, Clock.tick())
    parent.has_helpers, parent.uses_torch = True, False
    helper.blocks, helper.drew_at = blocks_for_helper(), parent.drew_at
    for listener in listeners:
        listener.handing_over(helper)
    return helper


def begin_task(pattern: Job) -> Job:
    """Make this worker's job a new task. `ThreadPool.map` makes many from one pattern."""
    previous = current_job()
    task = Job(thread := previous.thread, pattern.parent, pattern.number)
    task.is_task, task.blocks = True, pattern.blocks
    task.drew_at, task.observers = pattern.drew_at, pattern.observers
    task.streams = pattern.streams.copy()
    if not previous.is_task and previous is not MAIN:
        previous.is_over = True  # all that it did was to run the pool's initializer
    local.values[JOB] = task
    if thread is not None:
        of_thread[thread] = task
    for listener in listeners:
        listener.task_begins(task, previous)
    return task


def end_task(task: Job) -> None:
    task.is_over = True
    for listener in listeners:
        listener.task_ends(task)


def waited_for(helper: Job) -> None:
    for listener in listeners:
        listener.waited_for(helper)
    helper.was_awaited = True


def surroundings(helper: Job) -> ExitStack:
    """Enter what `running_helpers_in` has asked this helper to run in."""
    with ExitStack() as stack:
        blocks = [block for block in helper.blocks[around_helpers] if block.is_open]
        for context in blocks[-1].shared if blocks else ():
            stack.enter_context(context(helper))
        return stack.pop_all()


@contextmanager
def lent(values: Values) -> Iterator[None]:
    """Work with a copy of all of another thread's values. That is for the threads that take part
    in torch's own work: autograd's, Inductor's, and those to which a traced `forward` turns."""
    own = vars(local).get("values")
    try:
        local.values = values
        yield
    finally:
        if own is None:
            del local.values
        else:
            local.values = own
        discard(values)
