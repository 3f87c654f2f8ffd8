"""Two threads that want different kernels at the same time silently get the same, for C++ has one
choice. Now they get a RaceWarning.
"""

import threading
from functools import partial

from fxtl_autopatch._kernel_choices.choices import Choice, on_conflict
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state import race_log
from fxtl_autopatch._state.callers import users_line
from fxtl_autopatch._state.jobs import name_of
from fxtl_autopatch._state.threads import known_threads

PATCH = Patch("the races that remain going unnoticed (adds warnings)", needs=())


def _conflict(other: Choice) -> None:
    names = {vars(thread)["_ident"]: name_of(thread) for thread in known_threads()}
    race_log.record(
        "conflicting kernel choices",
        [names.get(thread, "unnamed") for thread in (threading.get_ident(), other.thread)],
        users_line(),
        "Both threads are in a sdpa_kernel() or flags() block, and both get the newer one's "
        "kernels until it ends.",
        "Make the same choice in both, or hold a lock around the blocks.",
    )


@PATCH.step("torch")
def apply(target: Target) -> None:
    target.change(partial(on_conflict.append, _conflict), on_conflict.clear)
