"""The default policy: a job that seeds gets a stream of its own, which its helpers share.

Threads that take turns must still get stock's numbers, so a stream is handed on. Whoever waits for
a job, and has not drawn since that job began, goes on with its stream. So does a pool's next task.
"""

from itertools import takewhile

from .._state import helpers
from .._state.jobs import MAIN, Handovers, Job
from .._state.threads import current_job
from .._torch.callers import called_by_user, calling_module
from . import kernels, routing
from .routing import Scope

# The threads that these start for themselves never seed.
_HOUSEKEEPING = ("torch.", "tqdm.", "multiprocessing.queues", "concurrent.futures.process")


class OwnStreams(routing.Policy, helpers.Listener):
    def __init__(self) -> None:
        self._watching_since = 0
        # Jobs with a stream that began before then. Someone may be waiting for one, unseen.
        self._unseen: list[Job] = []

    def watch(self) -> None:
        if not self._watching_since:
            Handovers.count += 1
            self._watching_since = Handovers.count
        helpers.follow_helpers(self)
        helpers.WAITS.hold(self)

    def drawing(self, job: Job, scope: Scope) -> Job:
        detour = scope.detour
        while job.boss and not job.stream and not (detour and job.number <= detour.number):
            job = job.boss
        if detour and not (job.stream and job.number > detour.number):
            return detour
        if job.stream and job is not MAIN:
            return job
        if self._unseen:
            self._continue_unseen()
        return MAIN

    def seeding(self, job: Job, method: str) -> Job:
        if job is not MAIN:
            self.watch()
            self._note_if_unseen(job)
        elif called_by_user("torch.random", "torch._compile", "torch._dynamo.eval_frame"):
            self.watch()
        return job

    def _note_if_unseen(self, job: Job) -> None:
        job.number = max(job.number, self._watching_since)
        if MAIN.settled < job.number == self._watching_since and job not in self._unseen:
            self._unseen.append(job)

    def _continue_unseen(self) -> None:
        """The main thread has never seeded, so it loses nothing if it did not in fact wait."""
        for job in list(self._unseen):
            if MAIN.settled >= self._watching_since or job.has_ended():
                self._unseen = [other for other in self._unseen if other is not job]
                if job.stream and MAIN.settled < self._watching_since:
                    MAIN.stream = job.leaves or job.stream.copy()

    def handing_over(self) -> None:
        """From here on it matters who draws, should the helper go on to seed."""
        if self._watching_since and not kernels.registered:
            starter = calling_module("threading", "concurrent.futures.thread")
            if not starter.startswith(_HOUSEKEEPING):
                routing.start_routing()

    def task_begins(self, task: Job, previous: Job) -> None:
        if previous.boss in (None, task.boss) and previous.number > task.settled:
            task.stream = task.leaves = previous.stream
        if kernels.registered:
            routing.stream().move_in()

    def task_ends(self, task: Job, following: Job, *, only_worker: bool) -> None:
        # A generator may have yielded inside fork_rng, and will go on in another task.
        if (detour := routing.own_detour()) and detour.boss is task:
            task.stream, task.leaves = detour.stream, None
            while block := routing.scopes.own_block():
                block.close()
        if task.stream is None:
            return
        was_carried = task.leaves is not None
        if not was_carried:  # a copy, for the helpers that outlive the task keep the original
            task.leaves = task.stream.copy()
            task.leaves.move_in()
        following.leaves = task.leaves
        if only_worker or was_carried:
            following.stream = task.leaves
            self._note_if_unseen(following)

    def waited_for(self, helper: Job) -> None:
        if not kernels.registered:
            return
        job, own = current_job(), routing.stream()
        ended = (helper, *takewhile(Job.has_ended, list(helper.line())[1:]))
        left = helper.leaves or next((each.stream for each in ended if each.stream), None)
        record = helper.leaves or helper  # a task, and its worker afterwards, leave the same stream
        if left and left is not own and helper.number > max(job.settled, record.taken):
            holder = routing.own_detour() or job
            holder.stream, holder.leaves = helper.leaves or left.copy(), None
            record.taken = helper.number
            if helper.number > self._watching_since:
                job.settled = helper.number
            if job is not MAIN:
                self._note_if_unseen(job)
        routing.stream().move_in()
