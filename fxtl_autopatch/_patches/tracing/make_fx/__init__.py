"""Traces by `make_fx` that overlap give wrong graphs. It keeps the current tracer, its
decompositions and the operator at hand in globals.

So one thread's graph is decomposed with another's table, and control flow is traced by the wrong
tracer. Now each thread has its own tracer, decompositions and current operator.
"""

from fxtl_autopatch._rewrite.edits import surround
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state.slots import MutableSlot, Slot

PATCH = Patch("make_fx using another thread's tracer or table")

_PROXY_MAP = "_FAKE_TENSOR_ID_TO_PROXY_MAP_FOR_EXPORT"


@PATCH.step("torch.fx.experimental.proxy_tensor")
def apply(target: Target) -> None:
    slots = {"_CURRENT_MAKE_FX_TRACER": Slot(None)}
    if target.has_feature(_PROXY_MAP, since=(2, 9)):
        slots[_PROXY_MAP] = MutableSlot(dict)
    # PyTorch has since put both in ContextVars, and then moved the table to the mode.
    fixes = "CURRENT_DECOMPOSITION_TABLE.set", "enable_decompositions"
    if not any(map(target.source.mentions, fixes)):
        slots["CURRENT_DECOMPOSITION_TABLE"] = MutableSlot(dict)
    if not target.source.mentions("ORIGINAL_ATEN.set"):
        slots["ORIGINAL_ATEN"] = Slot(None)
    target.isolate(slots)


@PATCH.step("torch.fx.experimental._sym_dispatch_mode", gone=(2, 5))
def symbolic_mode(target: Target) -> None:
    target.isolate({"SYM_FUNCTION_MODE": Slot(None)})


@PATCH.step("torch._ops")
def dispatch_cache(target: Target) -> None:
    """Two traces can miss an operator's cache together, and the slower must not object."""
    objections = "assert key not in self._dispatch_cache", "if key in self._dispatch_cache: raise"
    target.edit("OpOverload._get_dispatch", surround(*objections, by="pass"))
