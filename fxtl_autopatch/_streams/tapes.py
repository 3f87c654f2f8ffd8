"""Lets a checkpoint's recompute draw what its forward drew, although others drew in between.

The forward draws as on stock. Wherever it finds that the stream has moved since its own last draw,
it notes the state. The recompute, on a detour, jumps to that state at the same place.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from .._state.jobs import Job
from .._state.threads import current_job
from . import kernels, routing
from .gpu_tapes import GpuTape
from .stream import Stream, same_state, state_of

# Whether a helper of the block's is drawing, the number of draws so far, and of reads since.
Place = tuple[bool, int, int]


class _Counter:
    """Tells the places apart. A helper may work in only one of the two passes, so it is counted
    apart from the block's own thread. So are reads, which depend on whether grad mode is on."""

    def __init__(self) -> None:
        self.job = current_job()
        self._counts = {False: (0, 0), True: (0, 0)}
        self.calls = 0  # reads and writes of the state, which are seen even where draws are not

    def next_place(self, job: Job, *, draws: bool) -> Place:
        by_helper = job is not self.job
        drawn, reads = self._counts[by_helper]
        self._counts[by_helper] = (drawn + 1, 0) if draws else (drawn, reads + 1)
        return by_helper, drawn, 0 if draws else reads + 1


class Tape:
    """What one forward has noted."""

    def __init__(self) -> None:
        self.states: dict[Place, Any] = {}
        # If draws began to be seen in mid-forward, the calls so far and the state at that point.
        self.start: tuple[int, Any] | None = None
        self._gpus: GpuTape | None = None

    def saving_devices(self, device_module: Any, save: Callable[[], Any]) -> Any:
        """Call `save`, which reads the states that the recompute will rewind the devices to."""
        if device_module is torch.cuda and routing.route_gpus_if_shared():
            self._gpus = GpuTape()
        with self._recording_gpus():
            return save()

    def _recording_gpus(self) -> AbstractContextManager[None]:
        return self._gpus.recording() if self._gpus else nullcontext()

    @contextmanager
    def recording(self) -> Iterator[None]:
        routing.policy.watch()
        if routing.others_exist():
            routing.start_routing()
        outer = routing.scopes.get()
        inner = outer._replace(observers=(*outer.observers, _Recorder(self)))
        with routing.open_scope(inner), self._recording_gpus():
            yield

    def replaying_gpus(self, indices: list[int]) -> AbstractContextManager[None]:
        if self._gpus is None or torch.cuda.is_current_stream_capturing():
            return nullcontext()
        return self._gpus.replaying(routing.stream().gpus, indices)

    def replay(self) -> None:
        """Call this on the recompute's detour. It lasts as long as that does."""
        if self.states and routing.own_detour():
            routing.scopes.set(routing.scopes.get()._replace(observers=(_Player(self),)))


class _Recorder(_Counter):
    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self.tape, self.counting = tape, kernels.registered
        self._left: dict[bool, tuple[Stream, int]] = {}  # where each of the two last left a stream

    def before(self, job: Job, stream: Stream, *, draws: bool) -> None:
        if not self.counting:
            if not kernels.registered:
                self.calls += 1
                return
            self.counting, self.tape.start = True, (self.calls, state_of(stream.generator))
        place = self.next_place(job, draws=draws)
        if self._left.get(place[0]) != (stream, stream.draws):
            self.tape.states[place] = state_of(stream.generator)
        if draws:
            self._left[place[0]] = stream, stream.draws + 1

    def after_write(self, job: Job, stream: Stream) -> None:
        self.calls += 1
        self._left[job is not self.job] = stream, stream.draws


class _Player(_Counter):
    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self.states, self.start = tape.states, tape.start

    def before(self, job: Job, stream: Stream, *, draws: bool) -> None:
        if self.start is not None:
            calls, state = self.start
            if self.calls < calls or not same_state(state, state_of(stream.generator)):
                self.calls += not draws
                return
            self.start = None
        if (state := self.states.get(self.next_place(job, draws=draws))) is not None:
            stream.generator.set_state(state)
            stream.draws += 1  # so that a checkpoint within this one notes the jump

    def after_write(self, job: Job, stream: Stream) -> None:
        self.calls += 1
