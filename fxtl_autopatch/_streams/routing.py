"""Decides which stream a draw comes from, and which one a seed replaces.

A job draws from its own stream, or else from that of the nearest job that it works for. During a
detour it draws from a copy, which is thrown away afterwards: that is how fork_rng, a checkpoint's
recompute and a compile undo their own draws and nobody else's.
"""

import _thread
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import methodcaller
from typing import Any, NamedTuple, Protocol

import torch

from .._state.blocks import Block, Switch
from .._state.jobs import MAIN, Handovers, Job
from .._state.slots import RaceCount
from .._state.threads import current_job, has_company, local, this_thread
from . import gpus, kernels
from .stream import DEFAULT, FIRST, Stream, same_state, state_of

MAIN.stream = FIRST
_LAST_READ = "last read"  # the key, in a thread's values, of the state that it last asked for


class Observer(Protocol):
    def before(self, job: Job, stream: Stream, *, draws: bool) -> None:
        """The job holds the stream's lock, and is about to draw or to read the state."""

    def after_write(self, job: Job, stream: Stream) -> None:
        """The job has seeded, or set the state."""


class Scope(NamedTuple):
    """What a thread is inside of. Helpers that it starts there are inside of the same."""

    detour: Job | None = None  # holds the copy; its number tells which jobs began inside
    observers: tuple[Observer, ...] = ()


class Policy:
    """Whose stream a job uses outside detours. As on stock, that is always the main thread's."""

    def watch(self) -> None:
        """From now on it matters which helpers are started."""

    def drawing(self, job: Job, scope: Scope) -> Job:
        """The job, or the detour, whose stream this job draws from."""
        return scope.detour or MAIN

    def seeding(self, job: Job, method: str) -> Job:
        """The job whose stream is replaced when this one calls that method of the generator."""
        return MAIN

    def gpus_in_use(self, job: Job) -> gpus.GpuStreams:
        return stream().gpus

    def may_reside(self, job: Job) -> bool:
        return True


policy = Policy()
scopes = Switch(Scope())
kept_apart = RaceCount()


def others_exist() -> bool:
    """Whether there is a second Python thread, or has been one that mattered."""
    return kernels.registered or _thread._count() > 0


def start_routing() -> None:
    if not kernels.registered:
        kernels.register(use, use_gpu)


def start_routing_gpus() -> None:
    if not gpus.are_kept_apart:
        kernels.register_fused(use_gpu)
        gpus.are_kept_apart = True


def route_gpus_if_shared() -> bool:
    """Whether another thread could draw on this one's GPU. If so, all draws there are now seen."""
    if not has_company() or torch.cuda.is_current_stream_capturing():
        return False
    start_routing()
    start_routing_gpus()
    return True


def stream() -> Stream:
    return policy.drawing(current_job(), scopes.get()).stream  # type: ignore[no-any-return]


def use(action: Callable[[Any], Any], *, draws: bool = True) -> Any:
    """Call `action` with this thread's generator, which no other thread uses meanwhile."""
    job, scope = current_job(), scopes.get()
    own = policy.drawing(job, scope).stream
    if own.lock._is_owned():  # one operator draws through another
        return action(own.generator)
    with own.lock:
        if own.generator is not DEFAULT:
            kept_apart.races_prevented += 1
            own.move_in()
        for observer in scope.observers:
            observer.before(job, own, draws=draws)
        if draws:
            own.draws += 1
            job.settled = Handovers.count
        return action(own.generator)


def use_gpu(index: int, action: Callable[[Any], Any]) -> Any:
    """Call `action` with this thread's generator for that GPU."""
    if not gpus.are_kept_apart:
        return action(torch.cuda.default_generators[index])
    return stream().gpus.use(index, action, draws=True)


def read_state() -> Any:
    state = local.values[_LAST_READ] = use(state_of, draws=False)
    return state


def own_detour() -> Job | None:
    """The detour that this job is on, unless it is only the helper of the job that took it."""
    detour: Job | None = scopes.get().detour
    return detour if detour and current_job().number <= detour.number else None


def write(method: str, *args: Any, **kwargs: Any) -> Any:
    """Call manual_seed, seed or set_state for this job."""
    job = current_job()
    holder = own_detour() or policy.seeding(job, method)
    job.settled = Handovers.count
    if holder is MAIN and not kernels.registered:
        result = getattr(DEFAULT, method)(*args, **kwargs)
    else:
        result = _replace_stream(holder, job, method, methodcaller(method, *args, **kwargs))
    for observer in scopes.get().observers:
        observer.after_write(job, stream())
    return result


def _replace_stream(holder: Job, job: Job, method: str, set_up: Callable[[Any], Any]) -> Any:
    if own_detour() is None:
        start_routing()
    new = Stream(generator := torch._C.Generator(), may_reside=policy.may_reside(job))
    result = set_up(generator)
    seeds = method != "set_state"
    new.gpus = gpus.of(job) if seeds else policy.gpus_in_use(job)
    new.way_back = holder.stream.way_back if holder.stream else _state_if_saved(new)
    goes_back = method == "set_state" and same_state(new.way_back, state_of(generator))
    holder.stream, holder.leaves = None if goes_back else new, None
    stream().move_in()
    return DEFAULT if result is generator and new.may_reside else result


def _state_if_saved(new: Stream) -> Any:
    """The state of the shared stream that this job is leaving, if it has just saved that state.

    Putting it back then means sharing again. Otherwise every unseeded request that saves, seeds and
    restores would go on from a copy of one and the same state, and draw the same numbers.
    """
    saved = local.values.pop(_LAST_READ, None)
    if saved is None or not new.may_reside or same_state(saved, state_of(new.generator)):
        return None
    state = state_of(stream().copy().generator)
    return state if same_state(saved, state) else None


def open_scope(scope: Scope) -> Block:
    block = scopes.open(value=scope)
    block.for_helpers = True
    return block


@contextmanager
def detour(*, seen_by_observers: bool = True) -> Iterator[None]:
    """Draw from a copy of the stream. A lone thread needs none: torch's own restore will do.

    Autograd's threads do need one, for two of them can be at work for a lone thread. So does a
    checkpoint's forward, whose draws must be counted as they will be in its recompute.
    """
    if not (others_exist() or this_thread() is None or scopes.get().observers):
        yield
        return
    job, source = current_job(), stream()
    if _thread._count() or source.generator is not DEFAULT:
        start_routing()
    holder = Job(None, job, Handovers.count)
    if seen_by_observers:
        holder.stream = use(lambda _: stream().copy(), draws=False)
    else:
        holder.stream = source.copy()
    try:
        with open_scope(Scope(holder)):
            holder.stream.move_in()
            yield
    finally:
        stream().move_in()
