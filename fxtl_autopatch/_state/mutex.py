"""A Ctrl-C must not leave one of the package's locks held, or other threads would wait for ever.

Before Python 3.14, no interrupt can come between taking one of C's locks and the `with` statement
that will release it. From then on one can, so there the lock is taken by a method that undoes that.
"""

import _thread
import sys
from typing import Any

Mutex: Any = _thread.RLock


class _InterruptibleMutex(Mutex):  # type: ignore[misc]
    def __enter__(self) -> None:
        depth = self._recursion_count()
        try:
            self.acquire()
        except BaseException:
            if self._recursion_count() > depth:
                self.release()
            raise


if sys.version_info >= (3, 14):
    Mutex = _InterruptibleMutex
