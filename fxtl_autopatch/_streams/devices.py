"""Streams of random numbers, and the one generator for each device that they take turns in.

C++ extensions, CUDA graphs and code that names `torch.default_generator` read torch's own
generator, past every patch. So that generator holds the stream that was last used there, and the
other streams wait in copies. With one thread a GPU, it never changes hands.
"""

import itertools
import os
from collections.abc import Callable
from typing import Any

import torch

from .._state.jobs import MAIN, Job
from .._state.mutex import Mutex

Action = Callable[[Any], Any]  # is given a generator
# The keys of streams in `Job.own` are these two, and the index of a GPU.
CPU, EVERY_GPU = "stream on the CPU", "streams on every GPU"
Key = str | int

numbers = itertools.count()  # tells which of two streams is the newer
# What has been seeded before CUDA started. Torch applies the latest seed to each GPU as it starts.
queued_on_gpus: dict[object, Any] = {}


class Stream:
    """One sequence of random numbers. `start` is given a new generator, and sets its state."""

    stays_out = False  # whether it keeps out of torch's generator; see the patch thread_seeds

    def __init__(self, key: Key, start: Action | None) -> None:
        self.key, self.number, self._start = key, next(numbers), start
        self.lock: Any = Mutex()
        self.generator: Any = None  # its copy; None before its first use, and while it is held
        self.uses = 0  # draws and rewinds
        self.moves = 0  # those, and jumps

    def copy(self) -> Any:
        """The generator in which it waits, or None if torch's holds it. Needs `lock`."""
        real = device(self.key).real  # which first settles whether that holds this stream
        if (start := self._start) is not None:
            start(generator := torch.Generator() if self.key == CPU else real.clone_state())
            self.generator, self._start = generator, None
        return self.generator

    def use(self, action: Action) -> Any:
        """Call `action` with its generator, wherever that is."""
        while True:
            with self.lock:
                if (generator := self.copy()) is not None:
                    return action(generator)
            with (place := device(self.key)).lock:
                if self.generator is None:
                    return action(place.real)

    def clone(self) -> Any:
        return self.use(torch.Generator.clone_state)


class Device:
    """Torch's generator for one device. Whoever touches it holds `lock`, which stands in for the
    mutex that each draw takes on stock."""

    def __init__(self, real: Any, held: Stream) -> None:
        self.real, self.held, self.lock = real, held, Mutex()
        held._start = None
        self.is_busy = False  # only a hint, so that a draw from another stream need not wait
        self.user: Job | None = None  # the job that last drew here

    def hold(self, stream: Stream) -> None:
        """Put this stream into torch's generator. Both streams are whole after every step, so an
        interrupt can come at any."""
        with self.lock, stream.lock:
            if (waiting := stream.copy()) is not None:
                if self.held.generator is None:
                    self.held.generator = self.real.clone_state()
                self.real.set_state(waiting.get_state())
                self.held, stream.generator = stream, None


class PerGpu(dict[int, Stream]):
    """A stream on every GPU, each made when it is first asked for, so that CUDA need not start."""

    def __init__(self, start_for: Callable[[int], Action]) -> None:
        self._start_for = start_for

    def __missing__(self, index: int) -> Stream:
        return self.setdefault(index, Stream(index, self._start_for(index)))


MAIN.own[CPU] = Stream(CPU, None)
MAIN.own[EVERY_GPU] = queued_on_gpus[EVERY_GPU] = PerGpu(lambda _: torch.Generator.seed)
ON_CPU = Device(torch._C.default_generator, MAIN.own[CPU])
devices: dict[Key, Device] = {CPU: ON_CPU}


def device(key: Key) -> Device:
    if key not in devices:
        held = queued_on_gpus.get(key) or queued_on_gpus[EVERY_GPU][key]
        devices.setdefault(key, Device(torch.cuda.default_generators[key], held))
    return devices[key]


def gpus_started() -> range:
    """The GPUs that there are, or none until CUDA has started."""
    return range(len(torch.cuda.default_generators) if torch.cuda.is_initialized() else 0)


# A child must not inherit the generator in the middle of another thread's draw. The handlers are
# C's own, so no interrupt can come between them and the lock.
if hasattr(os, "register_at_fork"):
    _lock: Any = ON_CPU.lock
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock._at_fork_reinit
    )
