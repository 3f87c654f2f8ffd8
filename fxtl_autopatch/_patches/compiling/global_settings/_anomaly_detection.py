"""AOTAutograd traces with anomaly detection on, and with a filter for the warning that it gives.
Both are process-wide, and detection can deadlock two other threads that use one parameter: one of
them then wants the GIL while it holds the parameter's mutex, and the other the reverse.

Beside other threads a compile therefore leaves both alone. All that it needs from detection is the
line of the program at which each of autograd's nodes was made. Autograd numbers its nodes in order,
so the compile notes the next number whenever it leaves a line.
"""

import warnings
from bisect import bisect_right
from contextlib import AbstractContextManager, nullcontext
from operator import itemgetter
from typing import Any

import torch

from fxtl_autopatch._rewrite.edits import prologue, substitute, surround
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state import shared_changes
from fxtl_autopatch._state.company import others_may_compute
from fxtl_autopatch._state.slots import Slot

_lines = Slot(None)  # while this thread traces without detection: those numbers, with the stacks


def _catch_warnings() -> AbstractContextManager[object]:
    return nullcontext() if others_may_compute() else warnings.catch_warnings()


def _detect_anomaly(**options: Any) -> AbstractContextManager[object]:
    """If the program has turned detection on, its check for NaN must be off for fake tensors."""
    if others_may_compute() and not torch.is_anomaly_enabled():
        return _lines.set_to(_lines.get() or [(0, [])])
    return shared_changes.shared_context(
        __name__, lambda: torch.autograd.set_detect_anomaly(True, **options)
    )


def joint_trace(target: Target) -> None:
    target.edit_naming(
        "detect_anomaly",
        substitute("warnings.catch_warnings", by="_fxtl_catch_warnings"),
        surround("warnings.filterwarnings('ignore')", by="pass"),
        substitute("torch.autograd.detect_anomaly", by="_fxtl_detect_anomaly"),
        catch_warnings=_catch_warnings,
        detect_anomaly=_detect_anomaly,
    )


def _leaving_a_line() -> None:
    if (lines := _lines.get()) is not None:
        lines.append((torch.autograd._get_sequence_nr(), torch.fx.traceback.format_stack()))


def _stack_of(node: Any) -> list[str]:
    _leaving_a_line()
    lines = _lines.get() or []
    place = bisect_right(lines, node._sequence_nr(), key=itemgetter(0))
    return lines[place][1] if place < len(lines) else []


def lines_of_the_forward(target: Target) -> None:
    edits = prologue("_fxtl_leave()"), surround("yield", by="try: BODY\nfinally: _fxtl_leave()")
    target.edit("set_current_meta", *edits, leave=_leaving_a_line)


def lines_of_the_backward(target: Target) -> None:
    edit = substitute("node.metadata.get('traceback_')", by="HERE or _fxtl_stack_of(node)")
    target.edit("setup_stacktrace_preservation_hooks", edit, stack_of=_stack_of)
