"""Exports, saves and loads that overlap crash, for torch.export keeps its state in globals.

A second export finds the pre-dispatch modes taken, the first to finish clears the other's module
hierarchy, and a second save or load refuses to start. Now each thread has its own copy of that
state, and calls of `draft_export` take turns.
"""

import copyreg
import pickle
from types import SimpleNamespace
from typing import Any

import torch

from fxtl_autopatch._compiler.compile_lock import DYNAMO
from fxtl_autopatch._rewrite.common_steps import in_turns, per_thread
from fxtl_autopatch._rewrite.edits import locked, prologue, substitute
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state.locks import Lock
from fxtl_autopatch._state.slots import MutableSlot, Slot

PATCH = Patch("overlapping exports, saves and loads crashing")

PATCH.step("torch.export._trace")(
    per_thread({"_EXPORT_MODULE_HIERARCHY": (None, (2, 4)), "_EXPORT_FLAGS": (None, (2, 4))})
)
PATCH.step("torch._export.utils")(per_thread({"_DISABLE_ATEN_TO_ASSERTION_PASS": (False, (2, 8))}))
_DRAFTING = Lock()


@PATCH.step("torch.export._draft_export", since=(2, 6))
def drafts(target: Target) -> None:
    """A draft's report is made from a log, which a second draft takes over and others write to."""
    in_turns(_DRAFTING, "draft_export")(target)
    own = prologue("if _fxtl_turns.is_held_elsewhere(): return")
    target.edit("CaptureStructuredTrace.emit", own)


@PATCH.step("torch._ops")
def pre_dispatch(target: Target) -> None:
    name = "_mode_stack_state_for_pre_dispatch"
    target.isolate({name: MutableSlot(type(target.get(name)))})


class _Reducers:
    """Takes the place of `copyreg` for one save, which registers reducers for its own use."""

    def __init__(self) -> None:
        self.dispatch_table = dict(copyreg.dispatch_table)
        self.pickle = self.dispatch_table.__setitem__

    def save(self, *args: Any, **kwargs: Any) -> None:
        pickler = type("Pickler", (pickle.Pickler,), {"dispatch_table": self.dispatch_table})
        module = SimpleNamespace(**vars(pickle) | {"Pickler": pickler})
        torch.save(*args, pickle_module=module, **kwargs)


@PATCH.step("torch._export.serde.serialize")
def files(target: Target) -> None:
    target.isolate({"_CURRENT_DESERIALIZER": Slot(None)})
    target.edit(
        "serialize_torch_artifact",
        substitute("copyreg", by="_fxtl_reducers"),
        substitute("torch.save", by="_fxtl_reducers.save"),
        prologue("_fxtl_reducers = _fxtl_Reducers()"),
        Reducers=_Reducers,
    )


@PATCH.step("torch._dynamo.convert_frame")
def capture(target: Target) -> None:
    """Strict export runs Dynamo directly, without the lock that all of Dynamo relies on."""
    target.only_with("fullgraph_capture", since=(2, 9))
    functions = ["fullgraph_capture", "DynamoOutput.build_guards"]
    if target.has_feature("GraphCaptureOutput", since=(2, 10)):
        functions.append("GraphCaptureOutput.build_guards")
    for function in functions:
        target.edit(function, locked("_fxtl_dynamo"), dynamo=DYNAMO)
