"""AOTAutograd traces with anomaly detection on, and with a filter for the warning that it gives.
Both are process-wide, and detection can deadlock two other threads that use one parameter: one of
them then wants the GIL while it holds the parameter's mutex, and the other the reverse.

Beside other threads a compile therefore leaves both alone. All that it needs from detection is the
line of the forward that each node of the backward belongs to, and the traced graph has that too.
"""

import warnings
from bisect import bisect_left
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from fxtl_autopatch._rewrite.edits import prologue, substitute, surround
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state import shared_changes
from fxtl_autopatch._state.company import others_may_compute


def _catch_warnings() -> AbstractContextManager[object]:
    return nullcontext() if others_may_compute() else warnings.catch_warnings()


def _detect_anomaly(**options: Any) -> AbstractContextManager[object]:
    """If the program has turned detection on, its check for NaN must be off for fake tensors."""
    if others_may_compute() and not torch.is_anomaly_enabled():
        return nullcontext()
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


def _stack_finder() -> Callable[[Any], list[str]]:
    """Autograd numbers its nodes as it makes them, and each node of the graph has the latest number
    at its own making. So the first with a node's number, or a later one, is of the same call."""
    mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    stacks: dict[int, str] = {}
    for node in mode.tracer.graph.nodes if mode else ():
        if "seq_nr" in node.meta:
            stacks.setdefault(node.meta["seq_nr"], node.meta.get("stack_trace") or "")
    numbers = sorted(stacks)

    def stack_of(node: Any) -> list[str]:
        place = bisect_left(numbers, node._sequence_nr())
        return [stacks[number] for number in numbers[place : place + 1]]

    return stack_of


def stack_traces(target: Target) -> None:
    target.edit(
        "setup_stacktrace_preservation_hooks",
        substitute("node.metadata.get('traceback_')", by="HERE or _fxtl_stack_of(node)"),
        prologue("_fxtl_stack_of = _fxtl_stack_finder()"),
        stack_finder=_stack_finder,
    )
