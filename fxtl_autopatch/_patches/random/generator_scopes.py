"""A stretch of compiling, after which stock PyTorch puts the random generators back."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import methodcaller
from typing import Any

import torch

from ..._state.slots import Slot
from ..._streams import kernels, routing
from ..._streams.stream import state_of

Setter = Callable[[Any], object]

innermost = Slot(None)


class Scope:
    def __init__(self, *, alone: bool, draws_on_current_gpu: bool) -> None:
        self.outer: Scope | None = innermost.get()
        self.alone = alone  # then every draw is this thread's, and torch's own restores are right
        self._draws_on_current_gpu = draws_on_current_gpu
        self._gpu_states: dict[int, Any] = {}
        self._spare: random.Random | None = None

    def python_generator(self) -> random.Random:
        """A copy of Python's generator, which nobody needs to put back."""
        if self.outer is not None:
            return self.outer.python_generator()
        if self._spare is None:
            self._spare = random.Random(0)
            self._spare.setstate(random._inst.getstate())
        return self._spare

    def save_gpu(self, index: int) -> None:
        """The compile is about to draw on this GPU, or may do so unseen."""
        if index not in self._gpu_states and not torch.cuda.is_current_stream_capturing():
            self._gpu_states[index] = routing.use_gpu(index, state_of)

    def restore_gpus(self) -> None:
        for index, state in self._gpu_states.items():
            routing.use_gpu(index, methodcaller("set_state", state))

    def python(self, restore: Setter) -> Setter:
        return restore if self.alone else _skip

    def cuda(self, restore: Setter) -> Setter:
        """Torch saves the current GPU's generator, which may well be another thread's."""
        return restore if self.alone or self._draws_on_current_gpu else _skip


def _skip(state: Any) -> None:
    pass


@contextmanager
def compiling(*, draws_on_current_gpu: bool = False) -> Iterator[Scope]:
    """On the CPU, torch's own save and restore act on the detour."""
    scope = Scope(alone=not routing.others_exist(), draws_on_current_gpu=draws_on_current_gpu)
    if scope.outer is not None:
        scope.alone = scope.outer.alone
    told = kernels.before_gpu_draw.get()
    try:
        innermost.set(scope)
        kernels.before_gpu_draw.set(scope.save_gpu)
        with routing.detour(seen_by_observers=False):
            yield scope
    finally:
        kernels.before_gpu_draw.set(told)
        innermost.set(scope.outer)
        scope.restore_gpus()
