"""A stream is one sequence of random numbers on the CPU.

One stream at a time lives in `torch.default_generator`: the last that was used, unless another was
in mid-draw then. C++ extensions, and code that names that generator, reach it past every patch, and
so they get the right numbers whenever one thread draws at a time.
"""

import _thread
from typing import Any

import torch

from .._state.jobs import MAIN
from . import gpus

DEFAULT: Any = torch._C.default_generator


def state_of(generator: Any) -> Any:
    """Read from a clone, for the reason that the generator_lock patch gives."""
    return generator.clone_state().get_state()


def same_state(one: Any, other: Any) -> bool:
    """No mode or transform sees the comparison."""
    _C = torch._C
    with _C.DisableTorchFunction(), _C._DisableTorchDispatch(), _C._DisableFuncTorch():
        return bool(type(one) is type(other) is torch.Tensor and torch.equal(one, other))


class Stream:
    resident: "Stream"  # whoever changes this, or uses DEFAULT, holds the resident's lock

    def __init__(self, generator: Any, *, may_reside: bool = True) -> None:
        self.generator, self.may_reside = generator, may_reside
        # It stands in for the generator's own mutex, which each draw takes on stock.
        self.lock: Any = _thread.RLock()
        self.draws = 0
        self.taken = 0  # the number of the task that left it, once someone has gone on with it
        self.gpus = gpus.of(MAIN)
        self.way_back: Any = None  # the state at which its job left a stream that it shared

    def copy(self) -> "Stream":
        with self.lock:
            copy = Stream(self.generator.clone_state(), may_reside=self.may_reside)
        copy.gpus = self.gpus  # torch's own code saves and restores the GPUs that it should
        return copy

    def move_in(self) -> None:
        """Take over torch's generator, unless that would mean waiting for another stream's draw."""
        if self.generator is DEFAULT or not self.may_reside:
            return
        with self.lock:
            other = Stream.resident
            try:
                if other.lock.acquire(blocking=False):
                    self._replace(other)
            finally:
                try:  # asking first whether it is held would let an interrupt in
                    other.lock.release()
                except RuntimeError:
                    pass

    def wait_to_move_in(self) -> None:
        with self.lock:
            while self.generator is not DEFAULT:
                other = Stream.resident
                with other.lock:
                    self._replace(other)

    def _replace(self, other: "Stream") -> None:
        """Both streams are whole after every step, so an interrupt can come at any."""
        if other is Stream.resident and self.generator is not DEFAULT:
            if other.generator is DEFAULT:
                other.generator = DEFAULT.clone_state()
            DEFAULT.set_state(self.generator.get_state())
            Stream.resident, self.generator = self, DEFAULT


FIRST = Stream.resident = Stream(DEFAULT)
