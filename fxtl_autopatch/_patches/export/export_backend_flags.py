"""Export turns oneDNN, NNPACK and cuDNN off while it traces.

The switches are process-wide in C++, so other threads still see that. But overlapping exports used
to turn them back on in mid-trace, and then leave them off for good.
"""

from collections.abc import Iterator
from typing import Any

from ..._rewrite.target import Target
from ..._state.holds import shared_context


def _shared(stock: Any) -> Iterator[None]:
    with shared_context(__name__, stock):
        yield


def apply(target: Target) -> None:
    target.wrap_context("_ignore_backend_decomps", _shared)
