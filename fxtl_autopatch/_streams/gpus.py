"""The GPUs' side of a stream: for each GPU, where the numbers of one seeded job have got to.

Torch has one generator for each GPU, and seeding sets them all. Here a GPU's generator holds the
state of the job that last drew on it, and the other jobs' states wait in copies. With one thread a
GPU that never changes hands, so CUDA graphs and C++ extensions find the right numbers in it.
"""

import _thread
import weakref
from collections import defaultdict
from functools import partial
from typing import Any

import torch

from .._state.jobs import MAIN, Job
from . import gpu_tapes
from .gpu_tapes import Action

# Whether a worker has seeded, or a checkpoint has run beside threads. Till then stock's code runs.
are_kept_apart = False


class GpuStreams:
    def __init__(self, job: Job) -> None:
        self._job = weakref.ref(job)
        self.seed: int | None = None
        self._copies: dict[int, Any] = {}
        self._drawn_on: set[int] = set()
        self.usage: defaultdict[int, gpu_tapes.Usage] = defaultdict(gpu_tapes.Usage)

    def reseed(self, seed: int) -> None:
        global _first_resident
        self.seed, self._copies = seed, {}
        if not torch.cuda.is_initialized():  # torch will apply the last seed to every GPU
            _first_resident = self

    def use(self, index: int, action: Action, *, draws: bool, in_passing: bool = False) -> Any:
        """Call `action` with this job's generator for that GPU.

        Code that visits GPUs `in_passing`, as a seed does, takes none from a job that is using it.
        """
        observed = partial(gpu_tapes.run, self.usage[index], index, action, draws=draws)
        return self.hold(index, observed, in_passing=in_passing)

    def hold(self, index: int, action: Action, *, in_passing: bool = False) -> Any:
        """Like `use`, but unseen by checkpoints."""
        generator = torch.cuda.default_generators[index]
        with _locks[index]:
            other = _residents.get(index, _first_resident)
            if other is not self and not torch.cuda.is_current_stream_capturing():
                if in_passing and other._is_using(index):
                    return action(self._copy(index))
                other._copies[index] = generator.clone_state()
                generator.set_state(self._copy(index).get_state())
                _residents[index] = self
                self._copies.pop(index, None)
            if not in_passing:
                self._drawn_on.add(index)
            return action(generator)

    def _is_using(self, index: int) -> bool:
        job = self._job()
        has_drawn = index in self._drawn_on or torch.cuda.default_generators[index].get_offset()
        return bool(has_drawn and job and not job.has_ended())

    def _copy(self, index: int) -> Any:
        if (copy := self._copies.get(index)) is None:
            copy = self._copies[index] = torch.cuda.default_generators[index].clone_state()
            copy.seed() if self.seed is None else copy.manual_seed(self.seed)
        return copy


def of(job: Job) -> GpuStreams:
    if job.gpus is None:
        job.gpus = GpuStreams(job)
    return job.gpus  # type: ignore[no-any-return]


_first_resident = of(MAIN)
_residents: dict[int, GpuStreams] = {}
# Each stands in for the mutex of that GPU's generator, which every draw takes on stock.
_locks: defaultdict[int, Any] = defaultdict(_thread.RLock)
