"""What torch.export keeps while it exports or loads.

Shared, a second export finds the pre-dispatch modes taken, the first to finish clears the other's
module hierarchy, and a second load refuses to start.
"""

from .._edits import wrap_body
from .._target import Target
from .._threads import Fresh, Slot
from ._compile_lock import LOCKED, compile_lock


def trace(target: Target) -> None:
    target.isolate({"_EXPORT_MODULE_HIERARCHY": Slot(None), "_EXPORT_FLAGS": Slot(None)})


def pre_dispatch(target: Target) -> None:
    name = "_mode_stack_state_for_pre_dispatch"
    target.only_with("mode_stack_state")
    target.isolate({name: Fresh(type(target.get(name)))})


def loads(target: Target) -> None:
    target.isolate({"_CURRENT_DESERIALIZER": Slot(None)})


def passes(target: Target) -> None:
    switches = {"_DISABLE_ATEN_TO_ASSERTION_PASS": Slot(False), "RUN_WITH_INTERPRETER": Slot(True)}
    target.isolate({}, if_present=switches)


def capture(target: Target) -> None:
    """Strict export runs Dynamo directly, without the lock that all of Dynamo relies on."""
    target.only_with("def fullgraph_capture")
    target.edit("fullgraph_capture", wrap_body(LOCKED), compile_lock=compile_lock)
