"""Unseeded threads share one stream, so which of them gets which numbers depends on their timing.

Now every thread has a stream of its own, seeded or not. No stream is shared or handed on, and the
main thread keeps torch's generator. That changes the numbers of a right program, so the patch is
opt-in.
"""

import itertools
from functools import partial
from typing import Any

from fxtl_autopatch._random import access, kernels, turns
from fxtl_autopatch._random.devices import CPU, Stream
from fxtl_autopatch._random.lookup import find, lasting
from fxtl_autopatch._random.tapes import Player
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state.helpers import Listener
from fxtl_autopatch._state.jobs import MAIN, Job
from fxtl_autopatch._state.shared_changes import assignment
from fxtl_autopatch._state.threads import current_job

PATCH = Patch(
    "unseeded threads sharing one stream of random numbers", needs=("random_streams",), opt_in=True
)

_STEP = 0x9E3779B1  # odd, so that its multiples differ in the 32 bits that the generator uses


class _StreamForEveryThread(Listener):
    def __init__(self) -> None:
        # The main thread's stream, and a count of the threads that have begun one since its seed.
        self._main, self._order = find(MAIN, CPU), itertools.count(1)

    def _start(self, generator: Any) -> None:
        if (main := find(MAIN, CPU)) is not self._main:
            self._main, self._order = main, itertools.count(1)
        seed = main.clone().initial_seed()
        generator.manual_seed((seed * _STEP + next(self._order)) * _STEP % 2**32)

    def _new_stream(self) -> Stream:
        stream = Stream(CPU, self._start)
        stream.stays_out = True
        return stream

    def handing_over(self, helper: Job) -> None:
        if helper.thread is not None and not _is_in_a_recompute(helper):
            helper.streams[CPU] = self._new_stream()

    def task_begins(self, task: Job, previous: Job) -> None:
        """A pool's worker keeps its streams from task to task."""
        earlier = previous.streams_set_aside or previous.streams
        kept = {CPU: self._new_stream()} | {
            k: s for k, v in earlier.items() if (s := lasting(v)) is not None
        }
        if _is_in_a_recompute(task):
            task.streams_set_aside = kept
        else:
            task.streams |= kept


def _is_in_a_recompute(helper: Job) -> bool:
    """It must draw what the forward's helper drew, so it shares the recompute's stream."""
    return any(type(each) is Player for each in helper.observers)


def _stay_out(stream: Stream) -> None:
    stream.stays_out = stream.key == CPU and current_job() is not MAIN


@PATCH.step("torch")
def apply(target: Target) -> None:
    target.change(*assignment(turns, "hands_on", False))
    target.listen(_StreamForEveryThread())
    target.change(partial(access.after_seeding.append, _stay_out), access.after_seeding.clear)
    target.change(kernels.start_routing, lambda: None)
