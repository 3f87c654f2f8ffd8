"""Hands a job's streams on when it ends, so that threads that take turns get stock's numbers.

    concurrent.futures.wait([pool.submit(torch.manual_seed, 7)])
    torch.rand(1)  # from seed 7

They pass to the job that started it, unless that one has drawn since. A starter that has seeded
keeps its own, and the helpers that it starts next get them instead. Whoever joins the job or takes
its result gets them in any case, if it has not drawn since the job was handed over.
"""

from collections.abc import Callable

from .._state.helpers import Listener
from .._state.jobs import MAIN, Clock, Job
from .._state.threads import at_fork, current_job, local
from . import kernels
from .devices import EVERY_GPU, Key, Stream, gpus_started
from .draw_lock import DrawLock
from .lookup import (
    SEED_SCOPE,
    Inherited,
    SeedScope,
    Streams,
    find,
    give,
    has_seeded,
    holder,
    is_kept,
    lasting,
    load_all,
    source_of,
    usable,
)
from .tapes import Tape

hands_on = True  # false with the patch thread_seeds
# The threads that have streams to leave. Python tells nobody when a thread ends, so whoever could
# inherit from one calls `settle()` first.
seeded_threads: dict[Job, None] = {}
_handing_on = DrawLock()  # two jobs may end at once, and each must see what the other has left
at_fork(after_in_child=_handing_on._at_fork_reinit)


def note_streams(job: Job) -> None:
    """This job has been given streams, which are to pass on when it ends."""
    if job.has_ended():
        _leave_to_starter(job)
    elif job is not MAIN and not job.is_task and job.thread is not None and hands_on:
        seeded_threads[job] = None


def settle() -> None:
    """Two threads may do this at once, for the same streams are not passed on twice."""
    for job in list(seeded_threads):
        if job.has_ended():
            _leave_to_starter(job)
            seeded_threads.pop(job, None)


def _for_helpers(job: Job) -> Streams:
    """The streams that an ended helper has left for this seeded job's next helpers. They lapse
    when the job draws."""
    number, streams = job.streams_for_helpers
    return streams if number > getattr(job, "job", job).drew_at else {}


def _left_by(ended: Job) -> Streams:
    """The streams that a job leaves. One that it was merely started with is not among them."""
    if not (ended.streams or ended.streams_for_helpers[1]):  # as for most of a pool's tasks
        return {}
    streams = {key: usable(lasting(entry)) for key, entry in ended.streams.copy().items()}
    give(streams, _for_helpers(ended))
    # Once CUDA has started, each GPU's stream goes its own way.
    if (gpus := gpus_started()) and (entry := streams.pop(EVERY_GPU, None)) is not None:
        for index in (index for index in gpus if streams.get(index) is None):
            streams[index] = Inherited(source_of(entry)[index], is_kept(entry))
    return {
        key: source
        for key, entry in streams.items()
        if (source := source_of(entry)) is not None
        if is_kept(entry) or source.seeded_at > ended.number
    }


def _inherit(heir: Streams, ended: Job, streams: Streams, *, is_kept: bool) -> None:
    def inherited(key: Key) -> Inherited:
        if not ended.has_helpers:
            return Inherited(streams[key], is_kept, ended.number)
        earlier = usable(lasting(heir.get(key)))
        earlier = Inherited(*earlier[:3]) if type(earlier) is Inherited else earlier
        return Inherited(streams[key], is_kept, ended.number, ended, earlier)

    give(heir, {key: inherited(key) for key in streams})


def _taken_over(
    left: Streams, job: Job, otherwise: Callable[[Key, Stream, Stream], bool]
) -> Streams:
    """Those of the streams that are to take the place of the job's present ones. `otherwise` is
    given a key, the new stream and the present one, if neither outranks the other."""
    taken = {}
    for key, source in left.items():
        # Until CUDA starts, the first GPU's stream stands for all.
        new, present = (source[0], find(job, 0)) if key == EVERY_GPU else (source, find(job, key))
        if new.outranks(present) or (not present.outranks(new) and otherwise(key, new, present)):
            taken[key] = source
    return taken


def _leave_to_starter(ended: Job) -> None:
    heir = ended.parent or MAIN
    if ended.was_awaited or getattr(heir, "job", heir).drew_at >= ended.number:
        return
    if (type(heir) is SeedScope and heir.is_over) or not (left := _left_by(ended)):
        return
    _handing_on.run(_leave, ended, left, heir)


def _leave(ended: Job, left: Streams, heir: Job) -> None:
    next_helper = Job(None, heir, Clock.now + 1)
    next_helper.streams = _for_helpers(heir).copy()
    # Another helper that has drawn from the starter's stream since the seed would be rewound.
    streams = _taken_over(
        left, next_helper, lambda _, new, old: max(old.seeded_at, old.drawn_at) < new.seeded_at
    )
    if not streams:
        return
    if has_seeded(heir):
        _inherit(next_helper.streams, ended, streams, is_kept=False)
        heir.streams_for_helpers = ended.number, next_helper.streams
    else:  # a starter that has waited for an earlier seed goes on ignoring its parents' seeds
        _inherit(heir.streams, ended, streams, is_kept=any(map(is_kept, [*heir.streams.values()])))
    note_streams(heir)


class FollowsSeedScopes(Listener):
    """Lets a helper take part in the `fork_rng`, checkpoint or compile in which it starts."""

    def handing_over(self, helper: Job) -> None:
        helper.parent = owner = holder()
        if owner.observers:
            helper.observers = tuple(each for each in owner.observers if each.is_open)
            if any(type(each) is Tape for each in helper.observers):
                kernels.start_routing()  # it may draw in the forward, and not in the recompute

    def task_ends(self, task: Job) -> None:
        if SEED_SCOPE in local.values:
            # A generator may have yielded inside fork_rng, and will go on in another task.
            scopes = [
                job for job in holder().lineage() if type(job) is SeedScope and job.job is task
            ]
            for scope in reversed(scopes):
                give(task.streams, _left_by(scope))
            del local.values[SEED_SCOPE]
        task.observers = ()


class TakesTurns(Listener):
    def handing_over(self, helper: Job) -> None:
        if kernels.is_routing and hands_on:
            settle()
            helper.streams = _for_helpers(holder()).copy()

    def task_begins(self, task: Job, previous: Job) -> None:
        """A pool's worker keeps its streams for its next task from the same submitter, as a process
        would, while they are the newest. A job that is no task has run the pool's initializer."""
        if not (kernels.is_routing and hands_on):
            return
        is_related = previous.parent is task.parent or not previous.is_task
        if is_related and not previous.was_awaited and previous.number > task.drew_at:
            streams = _left_by(previous)
            if previous.is_task:
                streams = _taken_over(streams, task, lambda _, n, old: old.seeded_at <= n.seeded_at)
            _inherit(task.streams, previous, streams, is_kept=True)
        load_all()

    def task_ends(self, task: Job) -> None:
        if kernels.is_routing and hands_on:
            settle()
            _leave_to_starter(task)

    def waited_for(self, helper: Job) -> None:
        if not (kernels.is_routing and hands_on):
            return
        settle()
        job, heir = current_job(), holder()

        def is_the_latest(key: Key, *_: Stream) -> bool:
            """Of the helpers that are waited for, the last to be handed over wins."""
            entry = heir.streams.get(key)
            return not (type(entry) is Inherited and entry.is_kept and entry.number > helper.number)

        def take(left: Streams) -> None:
            taken = _taken_over(left, heir, is_the_latest)
            _inherit(heir.streams, helper, taken, is_kept=True)
            # What an earlier helper left for the next ones must not come back in their place.
            number, kept = heir.streams_for_helpers
            heir.streams_for_helpers = number, {key: kept[key] for key in kept.keys() - taken}

        if not helper.was_awaited and helper.number > job.drew_at and (left := _left_by(helper)):
            _handing_on.run(take, left)
            note_streams(heir)
        load_all()
