"""Export turns oneDNN, NNPACK and cuDNN off while it traces.

The switches are process-wide in C++, so other threads still see that. But overlapping exports used
to turn them back on in mid-trace, and then leave them off for good.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from .._holds import shared_context
from .._target import Target


def apply(target: Target) -> None:
    target.only_with("mkldnn")
    stock = contextmanager(target.get("_ignore_backend_decomps.__wrapped__"))

    def shared() -> Iterator[None]:
        with shared_context(__name__, stock):
            yield

    target.reroute_context("_ignore_backend_decomps", shared)
