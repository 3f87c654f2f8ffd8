"""Gives every thread a stream of its own, seeded or not. The main thread keeps torch's generator.

It is another policy for the mechanism of random_streams. No stream is shared or handed on.
"""

import threading
import weakref

import torch

from ..._rewrite.target import Target
from ..._state import helpers, shared_changes
from ..._state.jobs import MAIN, Job
from ..._streams import gpus, routing
from ..._streams.routing import Scope
from ..._streams.stream import Stream

_STEP = 0x9E3779B1  # odd, so that its multiples differ in the 32 bits that the generator uses


class _StreamForEveryThread(routing.Policy):
    def __init__(self) -> None:
        # A pool's worker keeps its stream from task to task, so each thread has a Job for that.
        self._holders: weakref.WeakKeyDictionary[threading.Thread, Job] = (
            weakref.WeakKeyDictionary()
        )
        self._unseeded = 0  # threads that have started a stream since the main thread was seeded

    def watch(self) -> None:
        helpers.follow_helpers(self)

    def _holder(self, job: Job) -> Job:
        if job is MAIN or (thread := job.thread) is None:
            return MAIN
        return self._holders.get(thread) or self._holders.setdefault(thread, Job(thread))

    def drawing(self, job: Job, scope: Scope) -> Job:
        # Only a recompute, which has an observer, takes its helpers along on the detour.
        if scope.detour and (job.number <= scope.detour.number or scope.observers):
            return scope.detour
        holder = self._holder(job)
        if holder.stream is None:
            with shared_changes.lock:
                generator = torch._C.Generator().manual_seed(self._next_seed())
                holder.stream = Stream(generator, may_reside=False)
        return holder

    def _next_seed(self) -> int:
        streams = [job.stream for job in list(self._holders.values()) if not job.has_ended()]
        taken = {stream.generator.initial_seed() for stream in streams if stream}
        while True:
            self._unseeded += 1
            seed = (MAIN.stream.generator.initial_seed() * _STEP + self._unseeded) * _STEP % 2**32
            if seed not in taken:
                return int(seed)

    def seeding(self, job: Job, method: str) -> Job:
        holder = self._holder(job)
        if holder is MAIN and method != "set_state":
            self._unseeded = 0
        return holder

    def gpus_in_use(self, job: Job) -> gpus.GpuStreams:
        """Asking for the thread's stream would start one, and use up a seed."""
        return (self._holder(job).stream or MAIN.stream).gpus  # type: ignore[no-any-return]

    def may_reside(self, job: Job) -> bool:
        return self._holder(job) is MAIN


def apply(target: Target) -> None:
    target.change(*shared_changes.assignment(routing, "policy", _StreamForEveryThread()))
    target.change(*shared_changes.assignment(helpers, "listener", helpers.Listener()))
    target.change(routing.start_routing, lambda: None)
