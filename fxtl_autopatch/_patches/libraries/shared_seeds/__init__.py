"""Trials that overlap reseed Python's and NumPy's global generators under each other, unnoticed.

`seed_everything` and `set_seed` seed those two as well as torch's. They stay shared, for programs
import their functions by name, so no copy for each thread could be exact. Now the user gets one
RaceWarning if trials that overlap have seeded them so, and anything has drawn from them.
"""

import random
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from fxtl_autopatch._patches.libraries._lightning import in_fabric
from fxtl_autopatch._rewrite.edits import require, within
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state import race_log, shared_changes
from fxtl_autopatch._state.callers import users_line
from fxtl_autopatch._state.helpers import Listener
from fxtl_autopatch._state.jobs import Job, name_of
from fxtl_autopatch._state.threads import current_job

PATCH = Patch("shared random and NumPy seeds going unnoticed (adds a warning)", needs=())


def _states() -> tuple[object, bytes]:
    numpy = sys.modules.get("numpy.random")
    state = numpy.get_state(legacy=False)["state"] if numpy else {}
    parts = (
        part.tobytes() if hasattr(part, "tobytes") else b"%d" % part for part in state.values()
    )
    return random.getstate(), b" ".join(parts)


class _Seeds(Listener):
    def __init__(self) -> None:
        self._seeders: weakref.WeakSet[Job] = weakref.WeakSet()
        # Those that have overlapped, until they end, with the names of their threads.
        self._rivals: weakref.WeakKeyDictionary[Job, str] = weakref.WeakKeyDictionary()
        self._as_seeded: object = None
        self._under_way, self._where = 0, ""  # how many seeds are being made, and the latest's line

    @contextmanager
    def seeding(self) -> Iterator[None]:
        job = current_job()
        with shared_changes.lock:
            # A job that starts a helper usually waits for it, so the helper's seed is no race.
            others = {j for j in self._seeders if not j.has_ended()} - {*job.lineage()}
            rivals = [*others, job] if others else []
            self._rivals |= {j: name_of(j.thread) for j in rivals}
            self._seeders.add(job)
            self._where = users_line("lightning", "pytorch_l", "transformers", "accelerate")
        self.look()
        try:
            with shared_changes.lock:
                self._under_way += 1
            yield
        finally:
            with shared_changes.lock:
                self._as_seeded, self._under_way = _states(), self._under_way - 1

    def look(self) -> None:
        if not self._rivals:
            return
        with shared_changes.lock:
            threads = list(self._rivals.values())
            has_drawn = not self._under_way and self._as_seeded not in (None, _states())
            for job in [job for job in self._rivals if has_drawn or job.has_ended()]:
                del self._rivals[job]
        if threads and has_drawn:
            race_log.record(
                "shared seeds of random and NumPy",
                threads,
                self._where,
                "Threads have reseeded Python's and NumPy's global generators under each other, "
                "and one has drawn from them, so none gets the numbers of its own seed.",
                "Give each a generator of its own, such as random.Random(seed) or "
                "numpy.random.default_rng(seed), or draw in a DataLoader that has workers.",
            )

    def task_ends(self, task: Job) -> None:
        if task in self._rivals:
            self.look()

    waited_for = task_ends  # type: ignore[assignment]


_SEEDS = _Seeds()


def _watch(function: str, target: Target) -> None:
    target.edit(function, require("random.seed"), within("_fxtl_seeding()"), seeding=_SEEDS.seeding)
    target.listen(_SEEDS)


PATCH.step(*in_fabric("utilities.seed"))(partial(_watch, "seed_everything"))
PATCH.step("transformers.trainer_utils", "accelerate.utils.random")(partial(_watch, "set_seed"))
