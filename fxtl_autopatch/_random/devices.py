"""Streams of random numbers, and the one generator for each device that they take turns in.

C++ extensions, CUDA graphs and code that names `torch.default_generator` read torch's own
generator, past every patch. So that generator holds the stream that was last used there, and the
other streams wait in copies. With one thread a GPU, it never changes hands.
"""

from collections.abc import Callable
from typing import Any

import torch

from .._state.company import runs_beside
from .._state.jobs import MAIN, Clock, Job
from .._state.threads import at_fork
from .draw_lock import DrawLock

Action = Callable[[Any], Any]  # is given a generator
# The keys of `Job.streams` are these two, and the index of a GPU.
CPU, EVERY_GPU = "the CPU", "every GPU"
Key = str | int

ELSEWHERE = object()  # the answer when a stream is not in the generator that has been locked


class Stream:
    """One sequence of random numbers. `start` is given a new generator, and sets its state."""

    stays_out = False  # whether it keeps out of torch's generator; see the patch thread_seeds
    drawn_at = -1  # the time of its latest draw
    is_from_a_state = False  # and not from a seed

    def __init__(self, key: Key, start: Action | None, seeded_at: int = 0) -> None:
        self.key, self.seeded_at, self._start = key, seeded_at or Clock.tick(), start
        self.lock = DrawLock()
        self.generator: Any = None  # its copy; None before its first use, and while it is held
        self.uses = 0  # draws and rewinds
        self.moves = 0  # draws, rewinds, and the jumps of a repeat or a recompute

    def outranks(self, other: "Stream") -> bool:
        """`torch.manual_seed` starts a stream on every GPU. One that its job never drew from loses
        to one that has been drawn from since, which is that of the GPU's own trainer."""
        return self.key != CPU and other.drawn_at < 0 and self.drawn_at >= other.seeded_at

    def copy(self) -> Any:
        """The generator that keeps its state, or None while torch's own does. Needs `lock`."""
        if self._start is None:
            return self.generator
        place = device(self.key)  # at a GPU's first use, torch may have started this stream there
        if (start := self._start) is not None:
            start(generator := torch.Generator() if self.key == CPU else place.real.clone_state())
            self.generator, self._start = generator, None
        return self.generator

    def use_copy(self, action: Action) -> Any:
        """Call `action` with the stream's copy. Gives ELSEWHERE if torch's generator holds it."""
        return self.lock.run(lambda: ELSEWHERE if (own := self.copy()) is None else action(own))

    def use(self, action: Action) -> Any:
        """Call `action` with its generator, wherever that is."""
        place, result = device(self.key), ELSEWHERE
        while result is ELSEWHERE and (result := self.use_copy(action)) is ELSEWHERE:
            result = place.run(lambda: action(place.real) if place.held is self else ELSEWHERE)
        return result

    def clone(self) -> Any:
        return self.use(torch.Generator.clone_state)


class Device(DrawLock):
    """Torch's generator for one device, and the lock for whoever touches it. That stands in for
    the mutex which each draw takes on stock."""

    def __init__(self) -> None:
        self.real: Any = None
        self.is_busy = False  # only a hint, so that a draw from another stream need not wait
        self.user: Job | None = None  # on a GPU, the job or scope that last drew there
        # The jobs that have drawn on that GPU, the latest last, each with its `user` at the time.
        self.users: dict[Job, Job] = {}

    def begin(self, real: Any, held: Stream) -> "Device":
        self.real, self.held, held._start = real, held, None
        return self

    def note_user(self, job: Job, user: Job) -> None:
        earlier = self.users.items()
        self.users = {j: u for j, u in earlier if j is not job and not j.has_ended()} | {job: user}
        self.user = user

    def running_users(self) -> list[Job]:
        """Draws that were made before any was routed are taken for the main thread's."""
        return [job for job in self.users or [MAIN] * self._has_drawn() if not job.has_ended()]

    def _has_drawn(self) -> bool:
        return self is not ON_CPU and self.real.get_offset() > 0

    def other_user(self) -> Job | None:
        """The job that has last drawn on this GPU, if it runs beside this one."""
        return next(filter(runs_beside, self.running_users()[-1:]), None)

    def hold(self, stream: Stream) -> None:
        """Put this stream into torch's generator."""
        self.run(stream.lock.run, self._swap, stream)

    def _swap(self, stream: Stream) -> None:
        while (waiting := stream.copy()) is not None:
            held, moves = self.held, self.held.moves + stream.moves
            saved, state = self.real.clone_state(), waiting.get_state()
            # Python runs a signal handler only after a call, so none can come between these lines.
            if self.held is held and moves == held.moves + stream.moves:
                held.generator, self.held, stream.generator = saved, stream, None
                self.real.set_state(state)

    def go_ahead(self, action: Callable[..., Any], *args: Any) -> Any:
        held, is_busy = self.held, self.is_busy
        try:
            return action(*args)
        finally:  # the holder may be just about to draw
            held.lock.run(self._swap, held)
            self.is_busy = is_busy


class PerGpu(dict[int, Stream]):
    """A stream on every GPU, each made when it is first asked for, so that CUDA need not start."""

    def __init__(self, start_for: Callable[[int], Action]) -> None:
        self._start_for, self.seeded_at = start_for, Clock.tick()

    def __missing__(self, index: int) -> Stream:
        return self.setdefault(index, Stream(index, self._start_for(index), self.seeded_at))


ON_CPU = Device().begin(torch._C.default_generator, Stream(CPU, None))
_devices: dict[Key, Device] = {CPU: ON_CPU}
# The streams that torch has put into the GPUs' generators as CUDA started.
at_start: dict[Key, Any] = {EVERY_GPU: PerGpu(lambda _: torch.Generator.seed)}


def device(key: Key) -> Device:
    if key not in _devices:
        held = at_start.get(key) or at_start[EVERY_GPU][key]
        _devices.setdefault(key, Device().begin(torch.cuda.default_generators[key], held))
    return _devices[key]


def gpus_started() -> range:
    """The GPUs that there are, or none until CUDA has started."""
    return range(len(torch.cuda.default_generators) if torch.cuda.is_initialized() else 0)


# A child must not inherit the generator in the middle of another thread's draw. The handlers are
# C's own, so no interrupt can come between them and the lock.
at_fork(
    before=ON_CPU.acquire, after_in_parent=ON_CPU.release, after_in_child=ON_CPU._at_fork_reinit
)
