"""Says which stream a thread draws from.

A job draws from its own stream if it has one, and otherwise from that of its nearest parent. Only a
seed gives it one. Inside `fork_rng`, a recompute or a compile, the seed goes to a Detour in the
job's place, and so ends with that block.
"""

from collections import deque
from typing import Any, NamedTuple

from .._state.company import runs_beside
from .._state.jobs import MAIN, Job
from .._state.threads import JOB, current_job, local
from .devices import CPU, EVERY_GPU, Key, Stream, device, gpus_started

DETOUR = "detour"  # the key, in a thread's values, of its innermost Detour


class Detour(Job):
    """The parent of the helpers that start inside a block, and the holder of its seeds.

    To end it, set `is_over` and empty `own`. That takes no call, so no interrupt can prevent it.
    """

    def __init__(self) -> None:
        super().__init__(None, outer := holder(), current_job().number)
        self.observers, self.job = outer.observers, current_job()

    def begin(self) -> None:
        local.values[DETOUR] = self

    def pass_on_repeats(self, own: dict[object, Any]) -> None:
        """`fork_rng` has ended with a restore, whose draws are to be repeated after the block."""
        for entry in own.values():
            if type(entry) is Repeat:
                outer = self.parent or MAIN
                entry.otherwise, outer.own[entry.key] = lasting(outer.own.get(entry.key)), entry


def holder() -> Job:
    """What a seed in this thread belongs to: its innermost open detour, or else its job."""
    values = local.values
    found = values.get(DETOUR)
    while type(found) is Detour and found.is_over:
        found = found.parent
    return found if type(found) is Detour else values[JOB]


class Repeat(Stream):
    """Earlier draws, which a thread is to get again before it goes back to `otherwise`. Each is
    given as its kind, and the generator to start from unless it follows on from the one before."""

    def __init__(
        self, key: Key, draws: list[tuple[object, Any]], otherwise: Any, since: int
    ) -> None:
        super().__init__(key, lambda generator: generator.set_state(draws[0][1].get_state()))
        self.draws, self.otherwise = deque(draws), otherwise
        self.since = since  # only the helpers that were handed over after this share the draws


class Loan(NamedTuple):
    """The stream of a seeded job that has ended, and has left helpers running. A request that
    starts a thread to stream its answer is such a job. While one of them is using torch, the stream
    is theirs, and whoever waited for the job draws from `otherwise`."""

    stream: Stream
    helpers: list[Job]
    otherwise: Stream | None


def lasting(entry: Any) -> Any:
    """An entry of `Job.own`, without any draws that are still to be repeated."""
    while type(entry) is Repeat:
        entry = entry.otherwise
    return entry


def in_force(entry: Any) -> Stream | None:
    if type(entry) is Repeat and not entry.draws:
        entry = lasting(entry)
    if type(entry) is Loan:
        is_taken = any(
            helper.used_torch_at >= 0 and not helper.has_ended() for helper in entry.helpers
        )
        return entry.otherwise if is_taken else entry.stream
    return entry  # type: ignore[no-any-return]


def find(job: Job, key: Key) -> Stream:
    """The stream of this job or detour. The main thread always has one."""
    helper = None  # the last job on the way that works for another
    while True:
        entry = job.own.get(key)
        if type(entry) is Repeat and helper and helper.number <= entry.since:
            entry = lasting(entry)
        if type(entry) is Stream or (entry is not None and (entry := in_force(entry)) is not None):
            return entry
        if key != CPU and (every := job.own.get(EVERY_GPU)) is not None:
            return every[key]  # type: ignore[no-any-return]
        helper, job = helper if type(job) is Detour else job, job.parent or MAIN


def put(job: Job, key: Key, entry: Any) -> None:
    if entry is None:
        job.own.pop(key, None)
    else:
        job.own[key] = entry


def streams_of(job: Job) -> dict[Any, Any]:
    """The job's own streams, by their keys."""
    entries = job.own.copy().items()
    own = {k: lasting(v) for k, v in entries if k in (CPU, EVERY_GPU) or type(k) is int}
    return {key: entry for key, entry in own.items() if entry is not None}


def make_real(key: Key) -> None:
    """Put this thread's stream into torch's generator, for the draws that no kernel sees. A GPU on
    which another thread is drawing is left alone: `torch.manual_seed` visits every GPU."""
    place, stream = device(key), find(holder(), key)
    if place.held is stream or place.is_busy or stream.stays_out:
        return
    if key != CPU and (user := place.user or (place.real.get_offset() and MAIN)):
        job = getattr(user, "job", user)
        if runs_beside(job) and find(user, key) is not stream:
            return
    place.hold(stream)


def make_all_real() -> None:
    for key in (CPU, *gpus_started()):
        make_real(key)
