"""`with sdpa_kernel(...)`, whose switches are process-wide in C++.

Overlapping blocks restore each other's choice, and leave it in place for good. Threads still see
each other's blocks, but now the newest open one holds, and the last to end restores the original.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..._rewrite.edits import surround, within
from ..._rewrite.target import Target
from ..._state import holds
from ..._state.slots import Tally

_KERNELS = ("flash", "mem_efficient", "math", "cudnn", "overrideable")
_SWITCHES = {
    **{f"_get_{name}_sdp_enabled": f"_set_sdp_use_{name}" for name in _KERNELS},
    "_get_sdp_priority_order": "_set_sdp_priority_order",
}

_open: list["_Block"] = []
_overlaps = Tally()


def _read() -> dict[str, Any]:
    return {
        put: getattr(torch._C, get)() for get, put in _SWITCHES.items() if get in vars(torch._C)
    }


class _Block:
    """Surrounds torch's generator. The lock is held while that runs, but not while it waits."""

    def __enter__(self) -> "_Block":
        holds.lock.acquire()
        self.before: dict[str, Any] = _read()
        self.afterwards: dict[str, Any] = {}  # where torch's own restore would be wrong
        _open.append(self)
        return self

    @contextmanager
    def waiting(self) -> Iterator[None]:
        holds.lock.release()
        try:
            yield
        finally:
            holds.lock.acquire()
            if later := _open[_open.index(self) + 1 :]:
                _overlaps.meetings += 1
                later[0].before = later[0].afterwards = self.before
                self.afterwards = _read()

    def __exit__(self, *error: object) -> None:
        try:
            _open.remove(self)
            for setter, value in self.afterwards.items():
                getattr(torch._C, setter)(value)
        finally:
            holds.lock.release()


def apply(target: Target) -> None:
    target.edit(
        "sdpa_kernel",
        surround("yield", by="with _fxtl_block.waiting(): BODY"),
        within("_fxtl_Block() as _fxtl_block"),
        Block=_Block,
    )
    target.count(_overlaps)
