"""Lets a thread put back a state that it has read, without rewinding any other thread.

    state = torch.get_rng_state()
    image = add_noise(image)
    torch.set_rng_state(state)
    mask = add_noise(mask)

The stream is rewound as on stock if it is the thread's own, or if nobody else has drawn from it in
between. Otherwise the thread gets its own draws again, and then goes back to sharing the stream.
The end of `fork_rng` or of a recompute never rewinds another thread.
"""

import weakref
from typing import Any

import torch

from .._state.jobs import MAIN, Clock, Job
from .devices import EVERY_GPU, Key, Stream, device
from .lookup import Repeat, SeedScope, find, is_kept, lasting, load

# A state can be kept for a whole run, so what is remembered for it must be bounded.
_MOST_DRAWS, _MOST_MARKS = 1000, 16


class Observer:
    """Follows the draws of a job, and of the helpers that it starts from now on. Each call comes
    while this thread has the stream to itself."""

    is_open = True

    def before_draw(self, stream: Stream, generator: Any, kind: object) -> None:
        """The thread is about to draw. Draws of equal `kind` use up equally many numbers."""

    def before_read(self, stream: Stream, generator: Any) -> None:
        """The thread asks for the state."""

    def after_write(self, stream: Stream, *, rewound: bool = False, met: bool = False) -> None:
        """The thread has seeded or set the state. It has `met` another thread if it could not
        rewind for that reason."""


class Mark(Observer):
    """A state that has been read, and the draws that its reader has made since."""

    def __init__(self, reader: Job, stream: Stream, generator: Any) -> None:
        self.reader, self.entry = weakref.ref(reader), reader.streams.get(stream.key)
        self.stream, self.generator = stream, generator.clone_state()
        self.shown = self.generator  # whose state the reader got; see `get_rng_state_all`
        self.seeded_since = weakref.WeakSet[Stream]()  # the restore undoes those seeds
        self.uses, self.moves = stream.uses, stream.moves  # `uses` also counts the reader's draws
        self._read_at = Clock.now
        self.tensor: Any = lambda: None  # the reader's copy of the state, weakly
        self._draws: list[tuple[object, Any]] = []
        self._longest = self._draws
        self._left: tuple[Stream, int] | None = None

    def before_draw(self, stream: Stream, generator: Any, kind: object) -> None:
        self.uses += stream is self.stream
        if stream.key != self.stream.key or len(self._draws) >= _MOST_DRAWS:
            return
        if stream not in self.seeded_since:
            follows_on = self._left == (stream, stream.moves)
            self._draws.append((kind, None if follows_on else generator.clone_state()))
            self._left = stream, stream.moves + 1

    def after_write(self, stream: Stream, *, rewound: bool = False, met: bool = False) -> None:
        self.uses += rewound and stream is self.stream

    def restore(self, reader: Job, *, spares_others: bool = False) -> Stream:
        """Put the state back, and return the stream that the reader then has."""

        def rewind(generator: Any) -> bool:
            met = stream.uses != self.uses
            if met and (spares_others or not _owns(reader, key)):
                return False
            # If it has drawn nothing, the other threads that have read a state need not know.
            moved = stream.moves != self.moves
            # Setting a GPU's state also makes cuDNN's RNNs there choose new dropout masks.
            if moved or device(key).other_user() is None:
                generator.set_state(self.generator.get_state())
            stream.uses, stream.moves = stream.uses + moved, stream.moves + moved
            self.moves = stream.moves
            for observer in reader.observers:
                observer.after_write(stream, rewound=moved, met=met)
            return True

        if len(self._draws) >= len(self._longest):
            self._longest = self._draws
        self._draws, self._left, key = [], None, self.stream.key
        if self.entry is None:
            reader.streams.pop(key, None)
        else:
            reader.streams[key] = self.entry
        if (stream := find(reader, key)) is not self.stream or not stream.use(rewind):
            if self._longest:
                reader.streams[key] = Repeat(key, self._longest, lasting(self.entry), self._read_at)
            for observer in reader.observers:
                observer.after_write(find(reader, key), met=True)
        load(key, reader)
        return find(reader, key)


def _owns(job: Job, key: Key) -> bool:
    """Whether the job's stream is its own, and not one that it shares with a parent."""
    entry = lasting(job.streams.get(key))
    entry = job.streams.get(EVERY_GPU) if entry is None and type(key) is int else entry
    return type(job) is not SeedScope and (job is MAIN or is_kept(entry))


def marks_of(job: Job, key: Key) -> list[Mark]:
    return [each for each in job.observers if type(each) is Mark and each.stream.key == key]


def remember(reader: Job, mark: Mark) -> None:
    """The newest few are kept even if their tensors are gone, since a program may keep a clone."""
    earlier = marks_of(reader, mark.stream.key)
    dropped = earlier[:-_MOST_MARKS] + [old for old in earlier[:-2] if old.tensor() is None]
    reader.observers = (*(each for each in reader.observers if each not in dropped), mark)


def mark_for(reader: Job, key: Key, state: Any) -> Mark | None:
    """The mark that this very job made when it read that state."""
    own = [mark for mark in reversed(marks_of(reader, key)) if mark.reader() is reader]
    own.sort(key=lambda mark: mark.tensor() is not state)  # the very tensor first
    _C = torch._C  # no mode or transform is to see the comparison
    with _C.DisableTorchFunction(), _C._DisableTorchDispatch(), _C._DisableFuncTorch():
        for mark in own:
            read = mark.shown if mark.tensor() is state else mark.generator
            if torch.equal(read.get_state(), state):
                return mark
    return None
