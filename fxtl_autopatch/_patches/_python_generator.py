"""Takes over the restore of Python's generator where torch does it from C++.

There, `random.getstate()` is called before Dynamo's frame callback and `random.setstate()` after
it, both looked up by name. The callback does the restore itself, if it may, and then replaces
`random.setstate` for just as long as it takes to swallow that one call.
"""

import random
import sys
from functools import partial
from types import FrameType
from typing import Any

from .. import _holds
from .._activity import Activity
from .._threads import get_ident, only_thread

# For each thread that is owed a call: where its callers stood. C++ calls from that same spot.
_owed: dict[int, list[tuple[int, int]]] = {}


class Callback(Activity):
    def __enter__(self) -> None:
        self._state = random.getstate()

    def __exit__(self, *error: object) -> None:
        if not self.any_threads() and only_thread():
            return
        self.if_alone(random.setstate)(self._state)
        frame: FrameType | None = sys._getframe(1).f_back
        spots: list[tuple[int, int]] = []
        while frame is not None and len(spots) < 4:  # a stance may have wrapped the callback
            spots.append((id(frame), frame.f_lasti))
            frame = frame.f_back
        _owed[get_ident()] = spots
        _holds.hold(Callback, get_ident(), _prepare)


def _prepare() -> _holds.Change:
    original = random.setstate

    def setstate(state: Any) -> None:
        spots = _owed.pop(get_ident(), None)
        if spots is not None:
            _holds.release(Callback, get_ident())
            caller = sys._getframe(1)
            if (id(caller), caller.f_lasti) in spots:
                return
        original(state)

    put = partial(setattr, random, "setstate")
    return partial(put, setstate), partial(put, original)
