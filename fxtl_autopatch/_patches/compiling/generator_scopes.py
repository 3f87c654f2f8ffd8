"""Decides, for a stretch of compiling, which of the random generators to put back."""

import random
from collections.abc import Callable
from typing import Any

import torch

from ..._state.slots import Slot, Tally
from ..._torch import generators
from ..._torch.clocks import Stopwatch

Setter = Callable[[Any], object]

innermost = Slot(None)
left_alone = Tally()


class Scope:
    """A stretch of compiling, after which stock PyTorch restores the generators."""

    def __init__(self, drawn: tuple[str, ...] = ()) -> None:
        self.outer: Scope | None = innermost.get()
        self.drawn = set(drawn)
        self.gpus: set[int] = self.outer.gpus if self.outer else set()  # those of the graph
        self.spare: random.Random | None = None
        self.stopwatch: Stopwatch = self.outer.stopwatch if self.outer else Stopwatch()

    def __enter__(self) -> "Scope":
        innermost.set(self)
        return self

    def __exit__(self, *error: object) -> None:
        innermost.set(self.outer)

    def _restoring(self, kind: str, setter: Setter, moved: Callable[[Any], bool]) -> Setter:
        def restore(state: Any) -> None:
            if kind in self.drawn:
                setter(state)
            elif moved(state):
                if self.stopwatch.others_ran():
                    left_alone.meetings += 1
                else:
                    setter(state)

        return restore

    def python(self, setter: Setter) -> Setter:
        return self._restoring("python", setter, lambda state: state != random.getstate())

    def cpu(self, setter: Setter) -> Setter:
        if generators.per_thread:
            return setter
        return self._restoring("cpu", setter, lambda s: generators.moved(generators.cpu_state, s))

    def cuda(self, setter: Setter) -> Setter:
        """Torch saves the current device's generator, which may well be another thread's."""
        if self.gpus and torch.cuda.current_device() in self.gpus:
            return setter
        read, others_ran = torch.cuda.get_rng_state, self.stopwatch.others_ran

        def moved(state: Any) -> bool:
            # Reading it can deadlock with a thread that uses it, as generator_lock explains.
            return not others_ran() and generators.moved(read, state)

        return self._restoring("cuda", setter, moved)


def note_draws(*kinds: str) -> None:
    """The innermost scope restores torch's generators. Python's may be left to an outer one."""
    if scope := innermost.get():
        scope.drawn.update(kinds)
    while scope and "python" in kinds:
        scope.drawn.add("python")
        scope = scope.outer
