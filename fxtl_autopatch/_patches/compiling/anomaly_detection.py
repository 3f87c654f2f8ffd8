"""AOTAutograd traces with anomaly detection on, and a filter for the warning that it gives.

Both are process-wide. The first thread in sets them and the last one out restores them, keeping the
filters that other threads have added meanwhile.
"""

import sys
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, SupportsIndex

import torch

from ..._rewrite.edits import substitute
from ..._rewrite.target import Target
from ..._state.holds import shared_context
from ..._state.slots import Slot

_tracing = Slot(False)


class _Filters(list[Any]):
    """The copy that catch_warnings() makes. A bystander's new filter goes to the original too."""

    def __init__(self, original: Any) -> None:
        super().__init__(original)
        self._original = original

    def insert(self, index: SupportsIndex, item: Any) -> None:
        super().insert(index, item)
        if not _tracing.get():
            self._original[:] = [item, *(other for other in self._original if other != item)]

    def append(self, item: Any) -> None:
        super().append(item)
        if not _tracing.get():
            self._original.append(item)


@contextmanager
def _with_a_copy() -> Iterator[None]:
    original = warnings.filters
    with warnings.catch_warnings():
        warnings.filters = _Filters(original)
        yield


@contextmanager
def _catch_warnings() -> Iterator[None]:
    outer, per_thread = _tracing.get(), getattr(sys.flags, "context_aware_warnings", False)
    try:
        _tracing.set(True)
        with warnings.catch_warnings() if per_thread else shared_context(_Filters, _with_a_copy):
            yield
    finally:
        _tracing.set(outer)


def _detect_anomaly(**options: Any) -> AbstractContextManager[object]:
    return shared_context(_detect_anomaly, lambda: torch.autograd.detect_anomaly(**options))


def apply(target: Target) -> None:
    target.edit_naming(
        "detect_anomaly",
        substitute("warnings.catch_warnings", by="_fxtl_catch_warnings"),
        substitute("torch.autograd.detect_anomaly", by="_fxtl_detect_anomaly"),
        catch_warnings=_catch_warnings,
        detect_anomaly=_detect_anomaly,
    )
    target.declare(
        "warnings.filters", "is a list subclass, in place of torch's copy, in AOTAutograd"
    )
