"""Every draw, read and seed of one of torch's generators arrives here, once routing is on.

Until then torch's own code runs on its own generators. Routing is turned on for good as soon as
there is something to keep apart: a worker seeds, or a thread saves a state, in order to put it
back, beside another that may draw.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import methodcaller
from typing import Any

import torch

from .._state.company import note_use, others_may_compute
from .._state.jobs import MAIN, Clock, Job
from .._state.slots import RaceCount
from .._state.threads import JOB, current_job, local
from . import kernels, marks, tapes
from .devices import CPU, EVERY_GPU, Action, Device, Key, PerGpu, Stream, gpus_started
from .lookup import DETOUR, Detour, Repeat, find, holder, make_real

is_routing = False
# Off without the patch random_streams. Only a compile then has streams of its own.
seeds_start_streams = False
kept_apart = RaceCount()  # draws that found another stream in torch's generator
after_seeding: list[Callable[[Stream], None]] = []  # for the patch thread_seeds


def start_routing() -> None:
    global is_routing
    if not is_routing:
        kernels.register(draw)
        is_routing = True


def route_if_others_may_draw() -> bool:
    if not is_routing and others_may_compute():
        start_routing()
    return is_routing


def routes_reads() -> bool:
    """Whoever reads a state may put it back, and must then know whether others have drawn."""
    return route_if_others_may_draw() if seeds_start_streams else is_routing


def draw(place: Device, key: Key, run: Action, operator: object, args: tuple[Any, ...]) -> Any:
    """Call `run` with the generator to draw from, or with None for torch's own."""
    if place.lock._is_owned():
        return run(None)  # one operator draws through another
    values = local.values
    job = values[JOB]
    owner = holder() if DETOUR in values else job
    job.drew_at = Clock.now
    if not job.uses_torch:
        note_use()
    stream, kind = find(owner, key), None
    if owner.observers or type(stream) is Repeat:
        first = args[0] if args else None
        kind = operator, first.numel() if isinstance(first, torch.Tensor) else first
        if type(stream) is Repeat and [draw[0] for draw in [*stream.draws][:1]] != [kind]:
            stream.draws.clear()  # another kind of draw would run on into other threads' numbers
            stream = find(owner, key)
    if place.held is not stream:
        kept_apart.races_prevented += 1
        # Only on the CPU does every operator take a generator, so that two can draw at once.
        if key == CPU and (place.is_busy or stream.stays_out):
            with stream.lock:
                if (generator := stream.copy()) is not None:
                    _before_draw(owner, stream, generator, kind)
                    return run(generator)
    with place.lock:
        try:
            place.is_busy, place.user = True, owner
            if place.held is not stream or stream.generator is not None:
                place.hold(stream)
            _before_draw(owner, stream, place.real, kind)
            return run(None)
        finally:
            place.is_busy = False


def _before_draw(owner: Job, stream: Stream, generator: Any, kind: object) -> None:
    if kind is not None:
        if type(stream) is Repeat and stream.draws and (start := stream.draws.popleft()[1]):
            generator.set_state(start.get_state())
            stream.moves += 1
        for observer in owner.observers:
            observer.before_draw(stream, generator, kind)
    stream.uses += 1
    stream.moves += 1


def _read(key: Key, action: Callable[[Job, Stream, Any], Any]) -> Any:
    def observed(generator: Any) -> Any:
        for observer in owner.observers:
            observer.before_read(stream, generator)
        return action(owner, stream, generator)

    stream = find(owner := holder(), key)
    return stream.use(observed)


def initial_seed(key: Key) -> int:
    return _read(key, lambda owner, stream, generator: generator.initial_seed())  # type: ignore[no-any-return]


def get_state(key: Key) -> Any:
    mark = _read(key, marks.Mark)
    mark.tensor = weakref.ref(state := mark.generator.get_state())
    marks.remember(holder(), mark)
    return state


def is_stocks_job(key: Key) -> bool:
    """Whether a seed, or a state that is set, can go straight to torch's generator."""
    note_use()
    job = current_job()
    job.drew_at = Clock.now
    if job is not MAIN and seeds_start_streams:
        start_routing()
    if not is_routing:
        for tape in holder().observers:
            tape.note_write(gpus_started() if key == EVERY_GPU else [key])
    return not is_routing


def seed(key: Key, start: Action, *, observed: bool = True) -> Stream:
    """Give this thread a new stream."""
    owner, stream = holder(), Stream(key, start)
    if not seeds_start_streams:
        (stream := find(owner, key)).use(start)
        return stream
    stream.copy()  # which raises torch's own error for a bad seed or state
    for function in after_seeding:
        function(stream)
    owner.own[key] = stream
    for mark in marks.marks_of(owner, key):
        mark.seeded_since.add(stream)
    for observer in owner.observers if observed else ():
        observer.after_write(stream)
    make_real(key)
    return stream


def set_state(key: Key, state: Any) -> None:
    owner, start = holder(), methodcaller("set_state", state)
    is_a_state = (storage := tapes.storage_of(state)) is not None and seeds_start_streams
    tape = tapes.by_saved_state.get(storage) if is_a_state else None
    if tape is not None and type(owner) is Detour:  # a recompute begins
        if not any(getattr(each, "tape", None) is tape for each in owner.observers):
            own = [m for m in owner.observers if type(m) is marks.Mark]
            owner.observers = (tapes.Player(tape), *own)
        seed(key, start, observed=False)
    elif is_a_state and (mark := marks.mark_for(owner, key, state)):
        mark.restore(owner, state)
        make_real(key)
    else:
        seed(key, start)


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
        state = find(outer, key).clone().get_state()
        return methodcaller("set_state", state)

    route_if_others_may_draw()
    outer, job, detour = holder(), current_job(), Detour()
    drew_at, detour.observers = job.drew_at, ()
    copies = PerGpu(copying)
    detour.own = {CPU: Stream(CPU, copying(CPU)), EVERY_GPU: copies}
    detour.own[CPU].stays_out = find(outer, CPU).stays_out
    try:
        detour.begin()
        make_real(CPU)
        yield
    finally:
        detour.is_over, detour.own, job.drew_at = True, {}, drew_at
        for key in (CPU, *copies):
            make_real(key)
