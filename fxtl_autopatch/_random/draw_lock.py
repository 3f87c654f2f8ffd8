"""The lock that a thread holds while it draws, which a signal handler cannot turn into a deadlock.

    signal.signal(signal.SIGTERM, lambda *_: prefetcher.join())
    torch.rand(10**8)  # the signal arrives here, while the prefetcher waits to draw

Stock PyTorch holds its lock in C++ only, so the handler runs after it is free. This one is held in
Python, where a handler or a finalizer can run at any call. A thread that has waited for a while
therefore looks at the holder's stack. If the holder is still in the same handler at the next look,
the thread goes ahead, as the handler itself could.
"""

import re
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from .._state.mutex import Mutex

# Seconds between two looks. A finalizer that merely takes its time is over long before.
_PATIENCE = 0.5


class DrawLock(Mutex):  # type: ignore[misc]
    _handler: FrameType | None = None  # in which the holder is known to be waiting
    _meanwhile: "DrawLock | None" = None  # for the threads that go ahead to take turns at

    def is_mine(self) -> bool:
        return bool(self._is_owned() or (self._meanwhile and self._meanwhile.is_mine()))

    def run(self, action: Callable[..., Any], *args: Any) -> Any:
        """Call `action` with the lock held."""
        if self.is_mine():
            return action(*args)
        try:
            if self.acquire(False) or self._wait():
                self._handler = None
                return action(*args)
        finally:
            try:  # with no test before it, since an interrupt could come between the two
                self.release()
            except RuntimeError:
                pass
        meanwhile = self.__dict__.setdefault("_meanwhile", DrawLock())
        return meanwhile.run(self.go_ahead, action, *args)

    def go_ahead(self, action: Callable[..., Any], *args: Any) -> Any:
        """Call `action` while the holder is stopped in a handler."""
        return action(*args)

    def _wait(self) -> bool:
        """Returns False, without the lock, if its holder is waiting in a handler."""
        suspect = self._handler
        while not self.acquire(True, 0 if suspect and suspect is self._handler else _PATIENCE):
            earlier, suspect = suspect, self._interruption()
            if suspect is not None and suspect is earlier:
                self._handler = suspect
                return False
        return True

    def _interruption(self) -> FrameType | None:
        """The outermost frame of other code that is running in the middle of the holder's `run`."""
        # The lock notes its owner as it is taken. Code of ours could be interrupted before it had.
        owner = int(re.findall(r"owner=(\d+)", repr(self))[0])
        frame, outermost, found = sys._current_frames().get(owner), None, None
        while frame is not None:
            if not str(frame.f_globals.get("__name__")).startswith("fxtl_autopatch."):
                outermost = frame
            elif frame.f_code is DrawLock.run.__code__ and frame.f_locals["self"] is self:
                found = outermost
            frame = frame.f_back
        return found
