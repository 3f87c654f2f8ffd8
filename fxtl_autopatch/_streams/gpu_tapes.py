"""Lets a checkpoint's recompute draw what its forward drew, on a GPU that threads share.

The forward draws as on stock, and notes each stretch of the stream that another thread used up
meanwhile. The recompute rewinds the GPU's generator as on stock, and skips those stretches. Whoever
else draws there during the recompute goes on from a copy of the state that it found. So with one
thread a GPU, nothing here ever moves a generator.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from .._state.blocks import Switch

Action = Callable[[Any], Any]  # is given the generator
Place = tuple[int, int, int]  # a GPU's index, and its generator's seed and offset


class Usage:
    """How one stream is being used on one GPU. Only the holder of that GPU's lock touches it."""

    def __init__(self) -> None:
        self.count = 0  # of draws, reads and writes
        self.is_busy = False
        self.set_aside: Any = None  # the stream's true state, while a recompute has rewound it


class _Stretch(NamedTuple):
    """Numbers that other threads used up."""

    reads_before: int  # how often the forward had read the state at the stretch's start
    end: Place


class _Inside(NamedTuple):
    """What a thread, with its helpers, is in the middle of."""

    recording: tuple["GpuTape", ...] = ()
    to_skip: dict[Place, _Stretch] | None = None
    # For each GPU that it has rewound: None, or its own generator if another had got there first.
    rewound: dict[int, Any] | None = None


_inside = Switch(_Inside())


def _place(generator: Any) -> Place:
    return generator.device.index, generator.initial_seed(), generator.get_offset()


def run(usage: Usage, index: int, action: Action, generator: Any, *, draws: bool) -> Any:
    """Every draw, read and write of a GPU's generator comes through here."""
    if usage.is_busy or torch.cuda.is_current_stream_capturing():
        return action(generator)
    inside = _inside.get()
    stand_in = (inside.rewound or {}).get(index, usage.set_aside)
    displaced = None if stand_in is None else generator.clone_state()
    try:
        usage.is_busy = True  # one operator may draw through another
        if displaced is not None:
            generator.set_state(stand_in.get_state())
        if inside.to_skip:
            _skip(inside.to_skip, usage, generator, draws=draws)
        if not inside.recording:
            return action(generator)
        found = _place(generator)
        result = action(generator)
        for tape in inside.recording:
            tape.note(usage, found, _place(generator))
        return result
    finally:
        usage.is_busy = False
        usage.count += 1
        if displaced is not None:
            stand_in.set_state(generator.clone_state().get_state())
            generator.set_state(displaced.get_state())


def _skip(stretches: dict[Place, _Stretch], usage: Usage, generator: Any, *, draws: bool) -> None:
    if stretch := stretches.pop(here := _place(generator), None):
        if stretch.reads_before and not draws:
            stretches[here] = stretch._replace(reads_before=stretch.reads_before - 1)
        else:
            generator.manual_seed(stretch.end[1]).set_offset(stretch.end[2])
            usage.count += 1  # so that a checkpoint within this one notes the jump


@contextmanager
def _within(inside: _Inside) -> Iterator[None]:
    with _inside.open(value=inside) as block:
        block.for_helpers = True
        yield


class GpuTape:
    """What one forward has noted."""

    def __init__(self) -> None:
        self._stretches: dict[Place, _Stretch] = {}  # by where they start
        # For each GPU, after the forward's last use: Usage.count, the place, and the reads there.
        self._left: dict[int, tuple[int, Place, int]] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        outer = _inside.get()
        with _within(outer._replace(recording=(*outer.recording, self))):
            yield

    def note(self, usage: Usage, found: Place, reached: Place) -> None:
        count, left, reads = self._left.get(found[0], (usage.count, found, -1))
        if count != usage.count and left != found:
            self._stretches[left], reads = _Stretch(reads, found), 0
        for start in list(self._stretches):
            if reached <= start < found:  # draws were undone, as a compile undoes its own
                del self._stretches[start]
        self._left[found[0]] = usage.count + 1, reached, reads + 1 if reached == found else 0

    @contextmanager
    def replaying(self, streams: Any, indices: Sequence[int]) -> Iterator[None]:
        """Surrounds a recompute, which is about to rewind `streams` on these GPUs."""
        rewound = dict(_inside.get().rewound or {})

        def set_aside(index: int, generator: Any) -> None:
            usage = streams.usage[index]
            if usage.set_aside is None:
                undo.callback(streams.hold, index, partial(bring_back, usage))
                rewound[index], usage.set_aside = None, generator.clone_state()
            else:
                rewound[index] = generator.clone_state()

        def bring_back(usage: Usage, generator: Any) -> None:
            state, usage.set_aside = usage.set_aside, None
            generator.set_state(state.get_state())

        with ExitStack() as undo:
            for index in {*indices} - {*rewound}:
                streams.hold(index, partial(set_aside, index))
            with _within(_Inside((), dict(self._stretches), rewound)):
                yield
