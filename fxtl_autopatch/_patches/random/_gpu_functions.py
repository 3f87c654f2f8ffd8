"""`torch.cuda.manual_seed` and its kin act on a generator that all threads share. These steps make
them act on the calling thread's streams. Both random_state and random_streams take them.

`get_rng_state_all` and `set_rng_state_all` speak for the process, as on stock, so that one thread
can save and resume the GPUs of all trainers.
"""

import weakref
from collections.abc import Callable
from operator import methodcaller
from typing import Any

import torch

from fxtl_autopatch._random import access, kernels, marks, tapes
from fxtl_autopatch._random.devices import (
    EVERY_GPU,
    Key,
    PerGpu,
    Stream,
    at_start,
    device,
    gpus_started,
)
from fxtl_autopatch._random.lookup import Inherited, SeedScope, find, give, has_seeded, holder, load
from fxtl_autopatch._rewrite.edits import substitute, surround
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state.company import others_may_compute, overlaps, running_users, runs_beside
from fxtl_autopatch._state.jobs import MAIN, Clock, Job
from fxtl_autopatch._state.threads import current_job

Callback = Callable[[], None]
# By the storage of each state that `get_rng_state_all` has given, the `_reader` at that time.
_read_by: "weakref.WeakKeyDictionary[Any, object]" = weakref.WeakKeyDictionary()


def _is_routed() -> bool:
    """Torch itself allows or refuses whatever is done to a generator during a capture."""
    return kernels.is_routing and not torch.cuda.is_current_stream_capturing()


def _write(stock: Callback, key: Key | None, method: str, value: Any = None) -> Callback:
    """Seed a GPU, or set its state; None is the current one. `stock` is what torch would call once
    CUDA has started, and this returns what to call in its place."""
    value = torch.Generator().seed() if value is None else value
    if not (gpus := gpus_started()):
        access.routes_writes(())
        return _queued(stock, 0 if key is None else key, methodcaller(method, value))
    if not (kernels.is_routing or others_may_compute()):
        access.routes_writes(gpus)
        return stock
    if torch.cuda.is_current_stream_capturing():
        return stock
    key = torch.cuda.current_device() if key is None else key
    for index in gpus if key == EVERY_GPU else [key]:
        access.write(index, method, value)
    return lambda: None


def _queued(stock: Callback, key: Key, start: Callable[[Any], Any]) -> Callback:
    """Torch leaves the call to whichever thread starts CUDA, and keeps only the latest seeds."""
    streams = {key: PerGpu(lambda _: start) if key == EVERY_GPU else Stream(key, start)}
    owner = holder()
    access.adopt(owner, streams)

    def write() -> None:
        if gpus := gpus_started():  # another thread has started CUDA, and may have drawn already
            for index in gpus if key == EVERY_GPU else [key]:
                load(index)
            return
        stock()
        # Torch applies seeds last, so they replace the states that this job has set after them.
        own = {k: s for k, s in at_start.items() if type(k) is int and owner.streams.get(k) is s}
        give(at_start, streams | own)

    return write


def _users(index: int) -> list[Job]:
    """The running jobs that have drawn on this GPU, the latest last. DataParallel's threads end
    with each step, so a trainer counts if its helper was the last to draw, from its stream, and no
    other trainer uses the GPU."""
    if not gpus_started():
        return []
    place = device(index)
    users, latest = place.running_users(), [*place.users][-1:]
    for job in (job for last in latest if last.has_ended() for job in last.lineage()):
        if runs_beside(job) and find(job, index) is place.held and {*users} <= {*job.lineage()}:
            return [*users, job]
    return users


def _drawn_on_by_caller(index: int) -> bool:
    """A GPU that the caller has since left to a helper of its own does not count."""
    job, users = current_job(), _users(index)
    return job in users and not any(
        job in later.lineage() for later in users[users.index(job) + 1 :]
    )


def _reader(index: int) -> object:
    """Tells a state that this job has read, unless it has set that GPU for every thread since. To
    put the state back must then reach those threads too."""
    return weakref.ref(job := current_job()), job.set_for_all_at.get(index)


def _is_a_new_trial_after(other: Job, index: int) -> bool:
    """A trial that has seeded, and saves before its first draw, means its own stream, and not that
    of a job which has used the GPU before that seed. A coordinator means its helpers' streams."""
    if current_job() in other.lineage() or any(map(_drawn_on_by_caller, gpus_started())):
        return False
    theirs = find(other, index)
    is_newer = find(holder(), index).seeded_at > max(theirs.drawn_at, theirs.seeded_at)
    return is_newer and (_is_callers(index) or not overlaps(other))


def _get_one_of_all(stock: Callable[[int], Any], index: int) -> Any:
    state = stock(index)
    if (storage := tapes.storage_of(state)) is not None:
        _read_by[storage] = _reader(index)
    if _is_routed() and not _drawn_on_by_caller(index):
        for job in [job for job in _users(index) if runs_beside(job)][-1:]:
            if not _is_a_new_trial_after(job, index):
                (mark := marks.marks_of(holder(), index)[-1]).shown = find(job, index).clone()
                state.copy_(mark.shown.get_state())
    return state


def _is_callers(index: int) -> bool:
    """A trial that has seeded, and resumes before its first draw, means its current GPU."""
    job, gpus = current_job(), gpus_started()
    if job is MAIN or not has_seeded(job) or any(map(_drawn_on_by_caller, gpus)):
        return _drawn_on_by_caller(index)
    return index == (torch.cuda.current_device() if gpus else 0)


def _set_all(stock: Callable[[Any, int], None], states: Any) -> None:
    if not (access.seeds_start_streams and access.routes_writes(gpus_started())) or (
        gpus_started() and not _is_routed()
    ):
        for index, state in enumerate(states):
            stock(state, index)
        return
    owner, job, states = holder(), current_job(), list(states)
    is_in_a_scope = any(type(j) is SeedScope and not j.is_over for j in owner.lineage())
    # Torch is left to refuse a state for which there is no GPU, or that is none.
    storages = [tapes.storage_of(state) for state in states[: len(gpus_started()) or None]]
    valid = [i for i, storage in enumerate(storages) if storage is not None and not is_in_a_scope]
    put_back = [i for i in valid if _read_by.get(storages[i]) == _reader(i)]
    own = [i for i in valid if _is_callers(i)]
    for_all = [i for i in valid if i not in put_back and (i not in own or i in job.set_for_all_at)]
    # This comes first, for another trainer may be restoring too.
    job.set_for_all_at |= dict.fromkeys(for_all, Clock.tick())
    for index, state in enumerate(states):
        if index in put_back and index not in own and (mark := marks.mark_for(owner, index, state)):
            mark.restore(owner, spares_others=True)
        elif index not in for_all:
            stock(state, index)
        elif gpus_started():
            _share(access.seed(owner, index, methodcaller("set_state", state)))
            load(index)
        else:
            stock(state, index)
            _share(find(owner, index))


def _share(stream: Stream) -> None:
    """Have every job draw from this stream, but for those that restore every GPU themselves. Each
    of those was written as a process, and has saved its own states."""
    shared = Inherited(stream, is_kept=True)
    jobs: set[Job] = {MAIN, *(job for user in running_users() for job in user.lineage())}
    for job in jobs:
        has_stream = stream.key in job.streams or EVERY_GPU in job.streams
        if has_stream and type(job) is not SeedScope and not job.set_for_all_at:
            job.streams[stream.key] = shared  # no call since the test, so no other thread has run


def _reads_state(generator: Any) -> bool:
    return generator.device.type == "cuda" and access.routes_reads() and _is_routed()


def _reads_seed(generator: Any) -> bool:
    return generator.device.type == "cuda" and _is_routed()


def readers(target: Target) -> None:
    target.only_with_cuda()
    for function, is_routed, read in (
        ("get_rng_state", _reads_state, access.get_state),
        ("initial_seed", _reads_seed, access.initial_seed),
    ):
        reading = f"""
BODY
if _fxtl_routes_{function}(default_generator):
    return _fxtl_{function}(default_generator.device.index)
"""
        helpers = {f"routes_{function}": is_routed, function: read}
        target.edit(function, surround("default_generator = ...", by=reading), **helpers)
    edit = substitute("get_rng_state(i)", by="_fxtl_one_of_all(get_rng_state, i)")
    target.edit("get_rng_state_all", edit, one_of_all=_get_one_of_all)


def readers_and_writers(target: Target) -> None:
    readers(target)
    writes = {
        "manual_seed": "None, 'manual_seed', seed",
        "manual_seed_all": f"{EVERY_GPU!r}, 'manual_seed', seed",
        "seed": "None, 'manual_seed'",
        "seed_all": f"{EVERY_GPU!r}, 'manual_seed'",
        "set_rng_state": "device.index, 'set_state', new_state",
    }
    for function, write in writes.items():
        edit = surround("_lazy_call(cb)", by=f"cb = _fxtl_write(cb, {write})\nBODY")
        target.edit(function, edit, write=_write)
    loop = "for i, state in enumerate(new_states): set_rng_state(state, i)"
    edit = surround(loop, by="_fxtl_set_all(set_rng_state, new_states)")
    target.edit("set_rng_state_all", edit, set_all=_set_all)
