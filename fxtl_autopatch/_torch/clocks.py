"""Threads' CPU clocks, which stand still while a thread waits."""

import os
import sys
import threading
import time
from typing import Any

from .._state.blocks import starts_in
from .._state.threads import this_thread

# Threads that start in these modules only move data or draw progress bars.
_HOUSEKEEPING = (
    "concurrent.futures.process",
    "multiprocessing.queues",
    "torch._inductor.",
    "torch.utils.data._utils.pin_memory",
    "tqdm.",
)


def cpu_time(native_id: int | None) -> int | None:
    """In nanoseconds, or None if it cannot be read."""
    if sys.platform != "linux" or native_id is None:
        return None
    try:
        # The kernel's id for a thread's clock. pthread_getcpuclockid would work it out too, but
        # it can crash on a thread that has just ended.
        return time.clock_gettime_ns(~native_id << 3 | 6)
    except OSError:
        return None


def _read_clocks() -> dict[threading.Thread, int | None]:
    clocks = {thread: cpu_time(thread.native_id) for thread in threading.enumerate()}
    # After a fork, older Pythons go on giving the parent's id for the main thread.
    if clocks.get(main := threading.main_thread(), 0) is None:
        clocks[main] = cpu_time(os.getpid())
    return clocks


class Stopwatch:
    """Tells whether any other Python thread has run since it was made."""

    def __init__(self) -> None:
        self._start = _read_clocks()

    def others_ran(self) -> bool:
        """Where there are no clocks, only a thread's start or end shows."""
        ran = {thread for thread, _ in _read_clocks().items() ^ self._start.items()} - {
            this_thread()
        }
        return not all(map(_keeps_house, ran))


def _keeps_house(thread: threading.Thread) -> bool:
    # A dummy stands for a thread of C++'s, which may be this very one.
    dummy = isinstance(thread, threading._DummyThread)
    return dummy or starts_in(thread, _HOUSEKEEPING) or thread in _inductor_workers()


def _inductor_workers() -> list[threading.Thread]:
    compiler = getattr(sys.modules.get("torch._inductor.async_compile"), "AsyncCompile", None)
    pool: Any = getattr(compiler, "pool", None)
    started = hasattr(pool, "cache_info") and pool.cache_info().currsize
    return list(pool()._threads) if started else []
