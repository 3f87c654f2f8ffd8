"""What torch.export keeps while it exports, saves or loads.

Shared, a second export finds the pre-dispatch modes taken, the first to finish clears the other's
module hierarchy, and a second save or load refuses to start.
"""

import copyreg
import pickle
from types import SimpleNamespace
from typing import Any

import torch

from .._edits import substitute, together, wrap_body
from .._target import Target
from .._threads import Fresh, Slot
from ._compile_lock import LOCKED, compile_lock


def trace(target: Target) -> None:
    target.isolate({"_EXPORT_MODULE_HIERARCHY": Slot(None), "_EXPORT_FLAGS": Slot(None)})


def pre_dispatch(target: Target) -> None:
    name = "_mode_stack_state_for_pre_dispatch"
    target.only_with("mode_stack_state")
    target.isolate({name: Fresh(type(target.get(name)))})


class _Reducers:
    """Takes the place of `copyreg` for one save, which registers reducers for its own use."""

    def __init__(self) -> None:
        self.dispatch_table = dict(copyreg.dispatch_table)
        self.pickle = self.dispatch_table.__setitem__

    def save(self, *args: Any, **kwargs: Any) -> None:
        pickler = type("Pickler", (pickle.Pickler,), {"dispatch_table": self.dispatch_table})
        module = SimpleNamespace(**vars(pickle) | {"Pickler": pickler})
        torch.save(*args, pickle_module=module, **kwargs)


def files(target: Target) -> None:
    target.isolate({"_CURRENT_DESERIALIZER": Slot(None)})
    edit = together(
        substitute("copyreg", "_fxtl_reducers"),
        substitute(r"torch\.save", "_fxtl_reducers.save"),
        wrap_body("_fxtl_reducers = _fxtl_Reducers()\nBODY"),
    )
    target.edit("serialize_torch_artifact", edit, Reducers=_Reducers)


def passes(target: Target) -> None:
    target.isolate({}, if_present={"_DISABLE_ATEN_TO_ASSERTION_PASS": Slot(False)})


def capture(target: Target) -> None:
    """Strict export runs Dynamo directly, without the lock that all of Dynamo relies on."""
    target.only_with("def fullgraph_capture")
    outputs = filter(target.has, ("DynamoOutput", "GraphCaptureOutput"))
    for function in ("fullgraph_capture", *(f"{output}.build_guards" for output in outputs)):
        target.edit(function, wrap_body(LOCKED), compile_lock=compile_lock)
