"""Hands a stream on, so that threads that take turns get the numbers that they get on stock.

    pool.submit(torch.manual_seed, 7).result()
    torch.rand(1)  # from seed 7

Whoever waits for a job, and has not drawn since that job was handed over, goes on with its streams.
A pool's worker also keeps them for its next task from the same submitter, as a process would.
"""

from .._state.helpers import Listener
from .._state.jobs import Job, of_thread
from .._state.threads import current_job, local
from . import access
from .devices import EVERY_GPU
from .lookup import DETOUR, Detour, Loan, holder, in_force, lasting, make_all_real, streams_of
from .tapes import Tape


def _hand_on(ended: Job, heir: Job) -> None:
    if not (streams := streams_of(ended)):
        return
    jobs = map(of_thread.get, filter(None, (thread() for thread in of_thread.keyrefs())))
    running = [job for job in jobs if job and job.parent is ended and not job.has_ended()]
    if EVERY_GPU in streams:  # it is newer than any stream that the heir has on one GPU
        for key in [key for key in streams_of(heir) if type(key) is int]:
            del heir.own[key]
    for key, entry in streams.items():
        if running and key != EVERY_GPU and (stream := in_force(entry)) is not None:
            entry = Loan(stream, running, in_force(lasting(heir.own.get(key))))
        heir.own[key] = entry


class FollowsDetours(Listener):
    """Lets a helper take part in the `fork_rng`, checkpoint or compile in which it starts."""

    def handing_over(self, helper: Job) -> None:
        helper.parent = owner = holder()
        helper.observers = tuple(each for each in owner.observers if each.is_open)
        if not access.is_routing and any(type(each) is Tape for each in helper.observers):
            access.start_routing()  # it may draw in the forward, and not in the recompute

    def task_ends(self, task: Job) -> None:
        # A generator may have yielded inside fork_rng, and will go on in another task.
        detours = [each for each in holder().line() if type(each) is Detour and each.job is task]
        for detour in reversed(detours):
            task.own |= streams_of(detour)
        local.values.pop(DETOUR, None)
        task.observers = ()


class TakesTurns(Listener):
    def task_begins(self, task: Job, previous: Job) -> None:
        if access.is_routing:
            # A job that is no task has run the pool's initializer.
            is_related = previous.parent is task.parent or not previous.is_task
            if is_related and not previous.was_awaited and previous.number > task.drew_at:
                _hand_on(previous, task)
            make_all_real()

    def waited_for(self, helper: Job) -> None:
        if access.is_routing:
            job = current_job()
            if not helper.was_awaited and helper.number > job.drew_at and streams_of(helper):
                _hand_on(helper, holder())
                job.drew_at = helper.number - 1  # which rules out the helpers before that one
            make_all_real()
