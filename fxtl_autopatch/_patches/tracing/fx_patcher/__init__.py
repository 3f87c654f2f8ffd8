"""A trace catches other threads' modules, for it replaces nn.Module's methods, `math` and fx.wrap
names for the whole process.

Other threads' modules get traced into the graph and return Proxies. A compile elsewhere takes the
replacements away in mid-trace, which silently changes the graph. Overlapping traces leave them in
for good. Now those replacements act in the tracing thread alone. FX keeps a record of each so that
it can undo it, and this patch puts records of its own in their place.
"""

import functools
from collections.abc import Callable
from typing import Any

from fxtl_autopatch._errors import Unfamiliar
from fxtl_autopatch._patches.tracing.fx_patcher._helper_threads import (
    Trace,
    note_argument,
    values_of_new_thread,
)
from fxtl_autopatch._patches.tracing.fx_patcher._module_methods import (
    MethodPatch,
    is_routed,
    routers_for,
)
from fxtl_autopatch._patches.tracing.fx_patcher._wrapped_functions import FunctionPatch, Wrappers
from fxtl_autopatch._rewrite.common_steps import per_thread
from fxtl_autopatch._rewrite.edits import prologue, substitute, surround, wrap_body
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state.threads import helper_lookups

PATCH = Patch("modules being traced into another thread's graph")

_AS_A_TRACE = """
_fxtl_trace = _fxtl_Trace(self)
try:
    _fxtl_trace.begin(root)
    BODY
finally:
    _fxtl_trace.end()
"""


@PATCH.step("torch.fx._symbolic_trace")
def apply(target: Target) -> None:
    routers = routers_for(target)
    wrappers = Wrappers(target.get("_create_wrapped_func"), target.get("_create_wrapped_method"))
    module_class = target.get("torch.nn.Module")

    def recording(stock: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(stock)
        def patch(self: Any, *args: Any, **kwargs: Any) -> None:
            named = dict(zip(("owner", "name", "new_fn"), args, strict=False)) | kwargs
            owner = named.get("owner", named.get("cls", named.get("frame_dict")))
            name, new_fn = named.get("name", ""), named.get("new_fn", len)
            record: MethodPatch | FunctionPatch
            if owner is module_class and name in routers:
                record = MethodPatch(routers[name], new_fn)
            elif wrappers.made(new_fn):
                record = FunctionPatch(owner, name, new_fn, wrappers)
            else:
                return stock(self, *args, **kwargs)
            self.patches_made.append(record)  # first, so that an interrupt still reverts it
            return record.patch()

        return patch

    if not isinstance(getattr(target.get("_Patcher")(), "patches_made", None), list):
        raise Unfamiliar(f"_Patcher has changed: {target.source.nearest('self.patches_made')}")
    per_thread({"CURRENT_PATCHER": (None, (2, 6))})(target)
    target.replace("_Patcher.patch_method", recording)
    target.replace("_Patcher.patch", recording)
    # make_fx shows user code no Proxy, so fx.wrap's wrappers would only break others' guards.
    only_users = substitute("_patch_wrapped_functions()", by="_fxtl_trace.by_user and HERE")
    again = "_fxtl_trace.checked(HERE, root, lambda: Tracer.trace(self, root, concrete_args))"
    checked = surround("return self.graph", by="BODY", returning=again)
    target.edit("Tracer.trace", only_users, checked, wrap_body(_AS_A_TRACE), Trace=Trace)
    target.edit("Tracer.create_arg", prologue("_fxtl_note(self, a)"), note=note_argument)
    # Both pick functions by id(), and must not be misled by another thread's wrappers.
    originals = substitute("frame_dict.items", "m.__dict__.items", by="_fxtl_originals(HERE)")
    for function in ("_autowrap_check", "Tracer.__init__"):
        target.edit(function, originals, originals=wrappers.originals)
    target.change(
        functools.partial(helper_lookups.append, values_of_new_thread),
        functools.partial(helper_lookups.remove, values_of_new_thread),
    )
    target.declare("math.__class__", "has a property for each function while FX wraps them")


@PATCH.step("torch._dynamo.guards")
def guards(target: Target) -> None:
    """Guard nn.Module's two methods by identity, since their code changes with each trace."""
    edit = substitute(
        "type(val) is types.FunctionType",
        "type(val) == types.FunctionType",
        # Saved guards must be of the kinds that torch knows how to load.
        by="HERE and (getattr(self, 'save_guards', False) or not _fxtl_is_routed(val))",
    )
    target.edit("GuardBuilder.CLOSURE_MATCH", edit, is_routed=is_routed)
