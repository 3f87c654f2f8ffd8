"""Threads' CPU clocks, which stand still while a thread waits."""

import sys
import time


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
