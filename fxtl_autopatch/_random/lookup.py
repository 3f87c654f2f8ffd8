"""Says which stream a thread draws from.

A job draws from its own stream if it has one, and otherwise from that of its nearest parent. A seed
gives it one, and so does the end of a seeded helper. Inside `fork_rng`, a recompute or a compile,
the seed goes to a SeedScope in the job's place, and so ends with that block.
"""

from collections import deque
from typing import Any, NamedTuple

import torch

from .._state.company import running_users
from .._state.jobs import MAIN, Job
from .._state.threads import JOB, current_job, local
from .devices import CPU, EVERY_GPU, ON_CPU, Key, PerGpu, Stream, at_start, device, gpus_started

SEED_SCOPE = "scope"  # the key, in a thread's values, of its innermost SeedScope
Streams = dict[Key, Any]  # each value is a Stream, a PerGpu, a Repeat or an Inherited


class SeedScope(Job):
    """A block whose seeds are to end with it. It is the parent of the helpers that start inside.

    To end it, set `is_over` and empty `streams`. That takes no call, which an interrupt could stop.
    """

    def __init__(self) -> None:
        super().__init__(None, outer := holder(), (job := current_job()).number)
        self.observers, self.job = outer.observers, job
        self.saved: set[Key] = set()  # the devices whose states have been read inside it

    def begin(self) -> None:
        local.values[SEED_SCOPE] = self

    def pass_on(self, streams: Streams) -> None:
        """`fork_rng` has ended. The draws that its restore could not rewind are to be repeated
        after the block, and a seed or a state stays on a GPU that it has not saved, as on stock."""
        outer = (self.parent or MAIN).streams
        for key, entry in streams.items():
            if type(entry) is Repeat:
                entry.otherwise, outer[key] = lasting(outer.get(key)), entry
        put_back = [k for k in self.saved if getattr(streams.get(k), "is_from_a_state", False)]
        seeds = {k: v for k, v in streams.items() if k != CPU and type(v) is not Repeat}
        give(outer, {k: v for k, v in seeds.items() if k not in put_back})


def holder() -> Job:
    """What a seed in this thread belongs to: its innermost open scope, or else its job."""
    values = local.values
    found = values.get(SEED_SCOPE)
    while type(found) is SeedScope and found.is_over:
        found = found.parent
    return found if type(found) is SeedScope else values[JOB]


class Repeat(Stream):
    """Earlier draws, which a thread is to get again before it goes back to `otherwise`. Each is
    given as its kind, and the generator to start from unless it follows on from the one before."""

    def __init__(
        self, key: Key, draws: list[tuple[object, Any]], otherwise: Any, since: int
    ) -> None:
        super().__init__(key, lambda generator: generator.set_state(draws[0][1].get_state()))
        self.draws, self.otherwise = deque(draws), otherwise
        self.since = since  # only the helpers that were handed over after this share the draws


class Inherited(NamedTuple):
    """A stream that a job has without having seeded: it was left by a job that has ended."""

    source: Stream | PerGpu
    # If true, a parent's later seed does not replace it. That is so for a job that waited for it.
    is_kept: bool = False
    number: int = 0  # that of the job which has left it
    # A request may end, and leave a thread to stream its answer. While such a helper of the job
    # that `left_it` is using torch, the stream is that helper's, and `otherwise` holds here.
    left_it: Job | None = None
    otherwise: Any = None

    def is_taken(self) -> bool:
        return self.left_it is not None and any(
            self.left_it in j.lineage() for j in running_users()
        )


# Until the main thread seeds, it has the streams with which torch began.
MAIN.streams = {CPU: Inherited(ON_CPU.held), EVERY_GPU: Inherited(at_start[EVERY_GPU])}


def lasting(entry: Any) -> Any:
    """An entry of `Job.streams`, without any draws that are still to be repeated."""
    while type(entry) is Repeat:
        entry = entry.otherwise
    return entry


def usable(entry: Any) -> Any:
    """An entry of `Job.streams`, or its `otherwise` if it is used up or a helper has it."""
    while (type(entry) is Repeat and not entry.draws) or (
        type(entry) is Inherited and entry.is_taken()
    ):
        entry = entry.otherwise
    return entry


def source_of(entry: Any) -> Any:
    return entry.source if type(entry) is Inherited else entry


def is_kept(entry: Any) -> bool:
    """Whether this entry of `Job.streams` holds for its job whatever the job's parents do."""
    return entry.is_kept if type(entry) is Inherited else entry is not None


def has_seeded(job: Job) -> bool:
    for entry in list(job.streams.values()):
        if type(lasting(entry)) in (Stream, PerGpu):
            return True
    return type(job) is SeedScope and has_seeded(job.parent or MAIN)


def find(job: Job, key: Key) -> Stream:
    """The stream of this job or scope. Going up through its parents, that is the newest stream
    until a job is reached that has seeded, or has waited for a helper that did."""
    if type(newest := job.streams.get(key)) is Stream:
        return newest
    newest = helper = None  # `helper` is the last job on the way that works for another
    while True:
        if streams := job.streams:
            entry = streams.get(key)
            if type(entry) is Repeat and helper and helper.number <= entry.since:
                entry = lasting(entry)
            if (entry := usable(entry)) is None and key != CPU:
                entry = usable(streams.get(EVERY_GPU))
            if (source := source_of(entry)) is not None:
                stream: Stream = source if isinstance(source, Stream) else source[key]
                newest = newest if newest and newest.seeded_at > stream.seeded_at else stream
                if job is MAIN or is_kept(entry):
                    return newest
        helper, job = helper if type(job) is SeedScope else job, job.parent or MAIN


def give(streams: Streams, new: Streams) -> None:
    """Add to a job's streams. One on every GPU takes the place of any on a single GPU."""
    streams.update(new)
    for key in list(streams) if EVERY_GPU in new else ():
        if type(key) is int and key not in new:
            streams.pop(key, None)


def load(key: Key, owner: Job | None = None) -> None:
    """Put this thread's stream into torch's generator, for the draws that no kernel sees. A GPU on
    which another thread is drawing is left alone: `torch.manual_seed` visits every GPU.

    A caller that has `holder()` passes it as `owner`, for it is slow in autograd's threads."""

    def unless_in_use() -> None:
        if (job := place.other_user()) is None or find(place.users.get(job, job), key) is stream:
            place.hold(stream)

    place, stream = device(key), find(owner or holder(), key)
    if place.held is stream or place.is_busy or stream.stays_out:
        return
    if key == CPU or not torch.cuda.is_current_stream_capturing():
        place.run(unless_in_use)


def load_all() -> None:
    for key in (CPU, *gpus_started()):
        load(key)
