"""Warns when two threads want different kernels at the same time, which C++ cannot give them."""

import threading
from functools import partial

from ..._rewrite.target import Target
from ..._state import race_log
from ..._state.callers import users_line
from ..._torch.kernel_choices import Choice, on_conflict


def _conflict(other: Choice) -> None:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    race_log.record(
        "conflicting kernel choices",
        [names.get(thread, "unnamed") for thread in (threading.get_ident(), other.thread)],
        users_line(),
        "Both threads are in a sdpa_kernel() or flags() block, and both get the newer one's "
        "kernels until it ends.",
        "Make the same choice in both, or hold a lock around the blocks.",
    )


def apply(target: Target) -> None:
    target.change(partial(on_conflict.append, _conflict), on_conflict.clear)
