"""What a trace replaces for the whole process: nn.Module's methods, `math`, and fx.wrap names.

Other threads' modules get traced into the graph and return Proxies. A compile elsewhere takes the
replacements away in mid-trace, which silently changes the graph. Overlapping traces leave them in
for good. Here the patcher's records are swapped for ones that act on the tracing thread alone.
"""

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from .._edits import substitute
from .._errors import Unfamiliar
from .._target import Target
from .._threads import Slot, only_thread
from ._fx_functions import FunctionPatch, Wrappers
from ._fx_modules import MethodPatch, is_routed, routers_for


def apply(target: Target) -> None:
    routers = routers_for(target)
    wrappers = Wrappers(target.get("_create_wrapped_func"), target.get("_create_wrapped_method"))
    module_class = target.get("torch.nn.Module")

    def record(patcher: Any, patch: MethodPatch | FunctionPatch) -> None:
        patcher.patches_made.append(patch)  # first, so that an interrupt still reverts it
        patch.patch()

    def patch_method(stock: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(stock)
        def patch(self: Any, cls: type, name: str, new_fn: Any, deduplicate: bool = True) -> None:
            if cls is module_class and name in routers:
                record(self, MethodPatch(routers[name], new_fn))
            elif wrappers.made(new_fn):
                record(self, FunctionPatch(cls, name, new_fn, wrappers))
            else:
                stock(self, cls, name, new_fn, deduplicate)

        return patch

    def patch_item(stock: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(stock)
        def patch(
            self: Any, frame_dict: Any, name: str, new_fn: Any, deduplicate: bool = True
        ) -> None:
            if wrappers.made(new_fn):
                record(self, FunctionPatch(frame_dict, name, new_fn, wrappers))
            else:
                stock(self, frame_dict, name, new_fn, deduplicate)

        return patch

    if not isinstance(getattr(target.get("_Patcher")(), "patches_made", None), list):
        raise Unfamiliar("_Patcher keeps no list of patches_made")
    if target.has("_new_patcher") or target.has("_maybe_revert_all_patches"):
        target.isolate({"CURRENT_PATCHER": Slot(None)})
    target.replace("_Patcher.patch_method", patch_method)
    target.replace("_Patcher.patch", patch_item)
    target.replace("_patch_wrapped_functions", _unless_make_fx)
    # Both pick functions by id(), and must not be misled by another thread's wrappers.
    originals = substitute(r"(frame_dict|m\.__dict__)\.items", "_fxtl_originals(HERE)")
    for function in ("_autowrap_check", "Tracer.__init__"):
        target.edit(function, originals, originals=wrappers.originals)


def folding(target: Target) -> None:
    """The prologue in nn.Module's methods needs this, which is defined long after FX is."""
    target.get("compiler.is_dynamo_compiling")


def guards(target: Target) -> None:
    """Guard nn.Module's two methods by identity, since their code changes with each trace."""
    target.only_with("CLOSURE_MATCH")
    edit = substitute(
        r"type\(val\) (is|==) types\.FunctionType",
        # Saved guards must be of the kinds that torch knows how to load.
        "HERE and (getattr(self, 'save_guards', False) or not _fxtl_is_routed(val))",
    )
    target.edit("GuardBuilder.CLOSURE_MATCH", edit, is_routed=is_routed)


def _unless_make_fx(stock: Callable[..., None]) -> Callable[..., None]:
    """make_fx shows user code no Proxy, so fx.wrap's wrappers would only break others' guards."""

    @functools.wraps(stock)
    def patch_wrapped_functions(*args: Any, **kwargs: Any) -> None:
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame.f_code.co_name in ("trace", "_fn", "inner"):
            frame = frame.f_back
        if frame is None or frame.f_code.co_name != "dispatch_trace" or only_thread():
            stock(*args, **kwargs)

    return patch_wrapped_functions
