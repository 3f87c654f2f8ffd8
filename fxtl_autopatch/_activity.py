"""Tells whether any other thread has run since a given moment.

The random generators and a few settings are shared by design, and a compile ends by restoring
them. That is right exactly when the compiling thread was the only one that could have changed
them. A thread's CPU clock stands still while it waits, which settles the matter for idle threads.
"""

import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from ._threads import get_ident, top_frames

# Threads that start in these modules only move data or draw progress bars.
_HOUSEKEEPING = (
    "concurrent.futures.process",
    "multiprocessing.queues",
    "torch._inductor.",
    "torch.utils.data._utils.pin_memory",
    "tqdm.",
)


def _clocks_are_fine() -> bool:
    """Linux's are, but some sandboxes advance them only by ticks, and would miss a short run."""
    return sys.platform == "linux" and time.thread_time_ns() < time.thread_time_ns()


_FINE_CLOCKS = all(_clocks_are_fine() for _ in range(3))


class Activity:
    def __init__(self) -> None:
        self._threads = _other_threads()
        self._marks = [_mark(ident) for ident in self._threads]

    def any_threads(self) -> bool:
        return bool(self._threads)

    def alone(self) -> bool:
        """Whether every other thread has stood still. When in doubt, no."""
        if _other_threads() != self._threads:
            return False
        # The clocks come last. A thread that wakes after this needs the GIL, which the caller
        # keeps for far longer than a restore takes.
        return None not in self._marks and self._marks == [_mark(i) for i in self._threads]

    def if_alone(self, restore: Callable[..., Any]) -> Callable[..., Any]:
        return restore if self.alone() else _nothing


def _nothing(*args: object, **kwargs: object) -> None:
    pass


def _other_threads() -> list[int]:
    others = top_frames().keys() - {get_ident()}
    if not others:
        return []
    inductor = sys.modules.get("torch._inductor.async_compile")
    pool = getattr(getattr(inductor, "AsyncCompile", None), "pool", None)
    if pool is not None and hasattr(pool, "cache_info") and pool.cache_info().currsize:
        for worker in list(getattr(pool(), "_threads", ())):
            others.discard(worker.ident)
    return sorted(ident for ident in others if not _is_housekeeping(ident))


def _is_housekeeping(ident: int) -> bool:
    thread = threading._active.get(ident)  # type: ignore[attr-defined]
    start = getattr(thread, "_target", None) or type(thread)
    return str(getattr(start, "__module__", "")).startswith(_HOUSEKEEPING)


def _mark(ident: int) -> object:
    """Something that stays equal for as long as the thread does not run, or None."""
    thread = threading._active.get(ident)  # type: ignore[attr-defined]
    if _FINE_CLOCKS and getattr(thread, "native_id", None):
        try:
            # The kernel's id for a thread's CPU clock. pthread_getcpuclockid would work it out
            # too, but it can crash on a thread that has just ended.
            return time.clock_gettime_ns(~thread.native_id << 3 | 6)
        except OSError:
            return None
    # Without clocks, a thread that is still in the very same call of wait() has not run.
    frame = top_frames().get(ident)
    waiting = frame is not None and frame.f_globals.get("__name__") in ("threading", "selectors")
    return frame if waiting else None
