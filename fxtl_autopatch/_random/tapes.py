"""Lets a checkpoint's recompute draw what its forward drew, although others drew in between.

The forward draws as on stock. Wherever it finds that the stream has moved since its own last draw,
it notes the state on a tape. The recompute draws from a stream of its own, and jumps to that state
at the same place. If the forward met no other thread, the recompute never jumps.
"""

import weakref
from collections.abc import Iterable
from typing import Any

import torch

from .._state.jobs import Clock, Job
from .._state.threads import current_job
from .devices import Key, Stream
from .marks import Mark, Observer

# A device, and whether it is a helper of the block's that draws there. A helper may work in only
# one of the two passes, so it is counted apart from the block's own thread.
Side = tuple[Key, bool]
Place = tuple[Side, int, int]  # with the number of draws so far, and of reads since the last

_NEVER = object()  # no state is equal to this


def storage_of(state: Any) -> Any:
    """None for anything but a generator's state. No mode sees the look at it."""
    with torch._C.DisableTorchFunction():
        is_a_state = type(state) is torch.Tensor and state.dtype is torch.uint8 and state.is_cpu
        return state.untyped_storage() if is_a_state and torch._C._has_storage(state) else None


def _contents(generator: Any) -> object:
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return generator.clone_state().get_state().tolist()


class _Pass(Observer):
    """Counts the draws and reads in one run of a checkpointed block, so that a forward and its
    recompute can name the same place."""

    def __init__(self) -> None:
        self.job: Job | None = current_job()
        self._counts: dict[Side, tuple[int, int]] = {}

    def side(self, stream: Stream) -> Side:
        return stream.key, current_job() is not self.job

    def visit(self, stream: Stream, generator: Any, *, draws: bool) -> None:
        raise NotImplementedError

    def next_place(self, stream: Stream, *, draws: bool) -> Place:
        """Reads do not shift the places of draws, for they depend on whether grad mode is on."""
        drawn, reads = self._counts.get(side := self.side(stream), (0, 0))
        self._counts[side] = (drawn + 1, 0) if draws else (drawn, reads + 1)
        return side, drawn, 0 if draws else reads + 1

    def before_draw(self, stream: Stream, generator: Any, kind: object) -> None:
        self.visit(stream, generator, draws=True)

    def before_read(self, stream: Stream, generator: Any) -> None:
        self.visit(stream, generator, draws=False)


class Tape(_Pass):
    """Follows a forward, from the marks of the states that it saved. There are none if draws were
    not yet routed when it began. Routing then begins if the forward starts a thread."""

    def __init__(self, marks: list[Mark]) -> None:
        super().__init__()
        self.states: dict[Place, Any] = {}
        self.met_others = False
        # If draws began to be seen in mid-forward: for each device, the state at the first of them.
        self.starts: dict[Key, object] | None = None if marks else {}
        self._left = {(m.stream.key, False): (m.stream, m.moves) for m in marks}
        self._has_written: set[Side] = set()

    def visit(self, stream: Stream, generator: Any, *, draws: bool) -> None:
        if self.starts is not None and stream.key not in self.starts:
            if not draws:
                return
            self.starts[stream.key] = _contents(generator)
        place = self.next_place(stream, draws=draws)
        has_moved = self._left.get(side := place[0]) != (stream, stream.moves)
        self.met_others |= has_moved and (side[1] or side in self._left)
        # A restore may have come out otherwise than it will in the recompute.
        if has_moved or side in self._has_written:
            self.states[place] = generator.clone_state()
        if draws:
            self._has_written.discard(side)
            self._left[side] = stream, stream.moves + 1

    def after_write(self, stream: Stream, *, rewound: bool = False, met: bool = False) -> None:
        self.note_write([stream.key])
        self.met_others |= met
        self._has_written.add(side := self.side(stream))
        self._left[side] = stream, stream.moves

    def keep_with(self, *states: object) -> None:
        for state in states:
            if (storage := storage_of(state)) is not None:
                by_saved_state[storage] = self

    def note_write(self, keys: Iterable[Key]) -> None:
        """Once a state has been set, the same one may come twice, and so cannot tell where counting
        began. The recompute then makes no jump on that device, as on stock."""
        if self.starts is not None:
            self.starts = dict.fromkeys(keys, _NEVER) | self.starts

    def end(self) -> None:
        self.is_open, self.job, self._left = False, None, {}
        if not self.met_others:
            self.states.clear()


class Player(_Pass):
    """Follows a recompute."""

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self.tape, self._began_at, self._started = tape, Clock.tick(), set[Key]()

    def visit(self, stream: Stream, generator: Any, *, draws: bool) -> None:
        # An older stream is shared, on a device whose state the checkpoint has not saved.
        if not self.tape.met_others or stream.seeded_at < self._began_at:
            return
        if self.tape.starts is not None and stream.key not in self._started:
            if not draws or _contents(generator) != self.tape.starts.get(stream.key):
                return
            self._started.add(stream.key)
        if (state := self.tape.states.get(self.next_place(stream, draws=draws))) is not None:
            generator.set_state(state.get_state())
            stream.moves += 1  # so that a checkpoint within this one notes the jump


# By the storage of each state that a forward has saved. That finds the tape wherever torch keeps
# the state, and lets it go with the state.
by_saved_state: "weakref.WeakKeyDictionary[Any, Tape]" = weakref.WeakKeyDictionary()
