"""A compile saves process-wide settings and puts them back when it ends.

So a default dtype, determinism, a matmul precision or a warnings filter that another thread sets
meanwhile is undone. Now they are restored only if no other thread has run. A frame that was traced
while a setting changed may have seen both values, so it is compiled again.
"""

import sys
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from .._activity import Activity
from .._edits import substitute, together, wrap_body
from .._holds import shared_context
from .._target import Target
from .._threads import Slot

_SETTERS = (
    r"torch\.(set_default_dtype|use_deterministic_algorithms|backends\._set_fp32_precision_state)"
    r"|torch\._C\._set_(deterministic_algorithms|cublas_allow_tf32|fp32_precision_setter)"
)
_WATCH = """
_fxtl_others = _fxtl_Activity()
BODY
"""
_RETRY = """
for _fxtl_attempt in _fxtl_attempts():
    with _fxtl_attempt:
        BODY
"""
_ATTEMPTS = 4

_can_retry = Slot(False)


class _Attempt(Activity):
    def __init__(self, *, last: bool) -> None:
        super().__init__()
        self._last = last

    def __enter__(self) -> None:
        self._settings = torch._C._dynamo.guards.GlobalStateGuard()
        self._outer = _can_retry.get()
        _can_retry.set(True)

    def __exit__(self, kind: object, error: object, traceback: object) -> bool:
        _can_retry.set(self._outer)
        failed = isinstance(error, Exception) and not self._last
        return failed and not self._settings.check() and not self.alone()


def _attempts() -> Iterator[_Attempt]:
    return (_Attempt(last=number == _ATTEMPTS - 1) for number in range(_ATTEMPTS))


def _excused(others: Activity) -> bool:
    """PyTorch raises if the settings have changed. That is of use only where we compile again."""
    return not _can_retry.get() and not others.alone()


def apply(target: Target) -> None:
    edit = together(
        substitute(_SETTERS, "_fxtl_others.if_alone(HERE)"),
        substitute(r"guards\.check\(\)", "HERE or _fxtl_excused(_fxtl_others)"),
        wrap_body(_WATCH, of="_fn"),
    )
    target.edit("preserve_global_state", edit, Activity=Activity, excused=_excused)
    if target.has("ConvertFrameAssert"):
        target.edit("ConvertFrameAssert.__call__", wrap_body(_RETRY), attempts=_attempts)
    else:
        retry = wrap_body(_RETRY, of="_convert_frame_assert")
        target.edit("convert_frame_assert", retry, attempts=_attempts)


@contextmanager
def _catch_own_warnings() -> Iterator[None]:
    others, before = Activity(), list(warnings.filters)
    with warnings.catch_warnings():
        yield
        filters: list[Any] = list(warnings.filters)
    if not others.alone():
        kept = [f for f in filters if f in before or "Anomaly Detection" not in str(f[1])]
        warnings.filters[:] = kept  # type: ignore[index]


def _catch_warnings() -> AbstractContextManager[object]:
    if getattr(sys.flags, "context_aware_warnings", False):
        return warnings.catch_warnings()
    return shared_context(_catch_warnings, _catch_own_warnings)


def _detect_anomaly(**options: Any) -> AbstractContextManager[object]:
    return shared_context(_detect_anomaly, lambda: torch.autograd.detect_anomaly(**options))


def joint_trace(target: Target) -> None:
    """AOTAutograd traces with anomaly detection on, and a filter for the warning that it gives."""
    edit = together(
        substitute(r"warnings\.catch_warnings", "_fxtl_catch_warnings"),
        substitute(r"torch\.autograd\.detect_anomaly", "_fxtl_detect_anomaly"),
    )
    target.edit_naming(
        "detect_anomaly", edit, catch_warnings=_catch_warnings, detect_anomaly=_detect_anomaly
    )
