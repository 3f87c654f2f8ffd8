"""Every draw, read and seed of one of torch's generators arrives here, once routing is on.

Until then torch's own code runs on its own generators. Routing is turned on for good as soon as
there is something to keep apart: a worker seeds, or a thread saves a state, in order to put it
back, beside another that may draw.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from operator import methodcaller
from typing import Any

import torch

from .._state.company import note_use, others_may_compute
from .._state.jobs import MAIN, Clock, Job
from .._state.threads import JOB, current_job, local
from . import kernels, marks, scripts, tapes, turns
from .devices import CPU, ELSEWHERE, EVERY_GPU, ON_CPU, Action, Device, Key, PerGpu, Stream
from .lookup import SEED_SCOPE, Inherited, Repeat, SeedScope, find, give, has_seeded, holder, load

# Off without the patch random_streams. Only a compile then has streams of its own.
seeds_start_streams = False
after_seeding: list[Callable[[Stream], None]] = []  # for the patch thread_seeds
around_gpu_draws: Any = None  # for the patch cuda_captures: makes a context manager for a GPU
_FIRST_SEED = ON_CPU.real.initial_seed()  # a random one, chosen by torch


def _prepare_routing() -> None:
    # The main thread's seeds have gone straight to torch's generator, where they can be seen.
    if type(entry := MAIN.streams[CPU]) is Inherited and ON_CPU.real.initial_seed() != _FIRST_SEED:
        MAIN.streams[CPU] = entry.source
    scripts.follow_branches()
    kernels.register(draw)


kernels.before_routing.append(_prepare_routing)


def route_if_others_may_draw() -> bool:
    if not kernels.is_routing and others_may_compute():
        kernels.start_routing()
    return kernels.is_routing


def routes_reads() -> bool:
    """Whoever reads a state may put it back, and must then know whether others have drawn."""
    return route_if_others_may_draw() if seeds_start_streams else kernels.is_routing


def stream_of(owner: Job, key: Key) -> Stream:
    """The stream that this job or scope draws from, now that some threads may have ended."""
    if type(stream := owner.streams.get(key)) is Stream:
        return stream
    if turns.seeded_threads and not has_seeded(owner):
        turns.settle()
    return find(owner, key)


def draw(place: Device, key: Key, run: Action, operator: object, args: tuple[Any, ...]) -> Any:
    """Call `run` with the generator to draw from, or with None for torch's own."""
    if place.is_mine():
        return run(None)  # one operator draws through another
    values = local.values
    job = values[JOB]
    owner = holder() if SEED_SCOPE in values else job
    if not job.uses_torch:
        note_use()
    stream, kind = stream_of(owner, key), None
    job.drew_at = stream.drawn_at = Clock.now
    if owner.observers or type(stream) is Repeat:
        first = args[0] if args else None
        kind = operator, first.numel() if isinstance(first, torch.Tensor) else first
        if type(stream) is Repeat and [draw[0] for draw in [*stream.draws][:1]] != [kind]:
            stream.draws.clear()  # another kind of draw would run on into other threads' numbers
            stream = find(owner, key)
    # Only on the CPU does every operator take a generator, so that two can draw at once.
    if place.held is not stream and key == CPU and (place.is_busy or stream.stays_out):
        result = stream.use_copy(lambda copy: run(_before_draw(owner, stream, copy, kind)))
        if result is not ELSEWHERE:
            return result
    if around_gpu_draws is None or key == CPU:
        return place.run(_draw_from_torchs, place, job, owner, stream, kind, run)
    with around_gpu_draws(key):
        return place.run(_draw_from_torchs, place, job, owner, stream, kind, run)


def _draw_from_torchs(
    place: Device, job: Job, owner: Job, stream: Stream, kind: object, run: Action
) -> Any:
    try:
        place.is_busy = True
        if place is not ON_CPU and place.user is not owner:
            place.note_user(job, owner)
        if place.held is not stream:
            place.hold(stream)
        _before_draw(owner, stream, place.real, kind)
        return run(None)
    finally:
        place.is_busy = False


def _before_draw(owner: Job, stream: Stream, generator: Any, kind: object) -> Any:
    if kind is not None:
        if type(stream) is Repeat and stream.draws and (start := stream.draws.popleft()[1]):
            generator.set_state(start.get_state())
            stream.moves += 1
        for observer in owner.observers:
            observer.before_draw(stream, generator, kind)
    stream.uses += 1
    stream.moves += 1
    return generator


def _read(owner: Job, key: Key, action: Callable[[Job, Stream, Any], Any]) -> Any:
    def observed(generator: Any) -> Any:
        for observer in owner.observers:
            observer.before_read(stream, generator)
        return action(owner, stream, generator)

    stream = stream_of(owner, key)
    return stream.use(observed)


def initial_seed(key: Key) -> int:
    return _read(holder(), key, lambda owner, stream, generator: generator.initial_seed())  # type: ignore[no-any-return]


def get_state(key: Key) -> Any:
    mark = _read(owner := holder(), key, marks.Mark)
    mark.tensor = weakref.ref(state := mark.generator.get_state())
    marks.remember(owner, mark)
    if type(owner) is SeedScope:
        owner.saved.add(key)
    return state


def routes_writes(keys: Iterable[Key]) -> bool:
    """This thread is about to seed these devices, or to set their states. Returns whether that is
    to start a stream, and not to go to the one that it has."""
    note_use()
    job = current_job()
    if job is not MAIN and seeds_start_streams:
        kernels.start_routing()
    turns.settle()
    job.drew_at = Clock.now
    if not kernels.is_routing:
        for tape in holder().observers:
            tape.note_write(keys)
    return kernels.is_routing and seeds_start_streams


def adopt(owner: Job, streams: dict[Key, Any]) -> None:
    """Make these the streams of this job or scope."""
    owner = owner if seeds_start_streams else MAIN
    give(owner.streams, streams)
    turns.note_streams(owner)


def seed(owner: Job, key: Key, start: Action, *, observed: bool = True) -> Stream:
    """Give this thread's job or scope a new stream."""
    stream = Stream(key, start)
    stream.copy()  # which raises torch's own error for a bad seed or state
    for function in after_seeding:
        function(stream)
    adopt(owner, {key: stream})
    for mark in marks.marks_of(owner, key):
        mark.seeded_since.add(stream)
    for observer in owner.observers if observed else ():
        observer.after_write(stream)
    load(key, owner)
    return stream


def write(key: Key, method: str, value: Any) -> Stream:
    """Call `manual_seed` or `set_state` for this thread. Returns the stream that it then has."""
    owner, start = holder(), methodcaller(method, value)
    if not routes_writes([key]):
        (stream := find(owner, key)).use(start)
        return stream
    if (storage := tapes.storage_of(value)) is None:
        return seed(owner, key, start)
    tape = tapes.by_saved_state.get(storage)
    if tape is not None and type(owner) is SeedScope:  # a recompute begins
        if not any(getattr(each, "tape", None) is tape for each in owner.observers):
            own = [m for m in owner.observers if type(m) is marks.Mark]
            owner.observers = (tapes.Player(tape), *own)
        stream = seed(owner, key, start, observed=False)
    elif mark := marks.mark_for(owner, key, value):
        return mark.restore(owner)
    else:
        stream = seed(owner, key, start)
    stream.is_from_a_state = True
    return stream


@contextmanager
def recording(*states: Any) -> Iterator[tapes.Tape]:
    """Surrounds a checkpoint's forward, which has just saved these states."""
    owner = holder()
    saved = [m for m in owner.observers if type(m) is marks.Mark and _is_in(m.tensor(), states)]
    tape = tapes.Tape(saved)
    tape.keep_with(*states)  # now, since a backward inside the block sets off its recompute
    try:
        owner.observers = (*(each for each in owner.observers if each not in saved), tape)
        yield tape
    finally:
        tape.is_open = False
        owner.observers = tuple(each for each in owner.observers if each is not tape)
        tape.end()


def _is_in(value: object, values: tuple[object, ...]) -> bool:
    return any(value is other for other in values)


@contextmanager
def on_copies() -> Iterator[None]:
    """Draw from copies of this thread's streams, which are then dropped. So a compile undoes its
    own draws and nobody else's."""

    def copying(key: Key) -> Action:
        state = stream_of(outer, key).clone().get_state()
        return methodcaller("set_state", state)

    route_if_others_may_draw()
    outer, job, scope = holder(), current_job(), SeedScope()
    drew_at, scope.observers = job.drew_at, ()
    copies = PerGpu(copying)
    scope.streams = {CPU: Stream(CPU, copying(CPU)), EVERY_GPU: copies}
    scope.streams[CPU].stays_out = find(outer, CPU).stays_out
    try:
        scope.begin()
        load(CPU)
        yield
    finally:
        scope.is_over, scope.streams, job.drew_at = True, {}, drew_at
        for key in (CPU, *copies):
            load(key)
