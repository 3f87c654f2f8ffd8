"""AOTAutograd traces with anomaly detection on, and a filter for the warning that it gives.

Both are process-wide. The first thread in now turns detection on, without the warning, and the last
one out turns it off. Beside other threads the filters are left alone.
"""

import warnings
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from fxtl_autopatch._rewrite.edits import substitute, surround
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state import shared_changes
from fxtl_autopatch._state.company import others_may_compute


def _catch_warnings() -> AbstractContextManager[object]:
    return nullcontext() if others_may_compute() else warnings.catch_warnings()


def _detect_anomaly(**options: Any) -> AbstractContextManager[object]:
    return shared_changes.shared_context(
        __name__, lambda: torch.autograd.set_detect_anomaly(True, **options)
    )


def apply(target: Target) -> None:
    target.edit_naming(
        "detect_anomaly",
        substitute("warnings.catch_warnings", by="_fxtl_catch_warnings"),
        surround("warnings.filterwarnings('ignore')", by="pass"),
        substitute("torch.autograd.detect_anomaly", by="_fxtl_detect_anomaly"),
        catch_warnings=_catch_warnings,
        detect_anomaly=_detect_anomaly,
    )
