"""A thread that runs, trains or saves a model gets the tensors that another thread's export or
`functional_call` has swapped into it.

Export, AOTAutograd and `functional_call` swap other tensors into the user's own model, and updates
that are made meanwhile are lost when the old ones come back. The TorchScript ONNX exporter does the
same to `training`. Now only the thread that has swapped them sees those tensors. `_views.py` says
how.

Another thread's first read of a model cannot be seen in advance, and it may not be made to wait,
for the swapped forward may be waiting for it. So there is a view beside any living thread.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from fxtl_autopatch._compiler.compile_lock import DYNAMO
from fxtl_autopatch._errors import NotNeeded
from fxtl_autopatch._rewrite.edits import (
    prologue,
    require,
    substitute,
    surround,
    under,
    within,
    wrap_body,
)
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state.company import others_may_compute

from . import _compiled_code as compiled_code
from . import _dicts, _reach, _views

PATCH = Patch("a shared model holding another thread's stand-ins", needs=("autograd_threads",))

# Dynamo, where it traces `functional_call` or an assignment, is to see only torch's code.
_ON_A_VIEW = """
if torch.compiler.is_dynamo_compiling():
    BODY
else:
    with _fxtl_view_for_swap(accessor, untied_parameters_and_buffers):
        BODY
"""
_MANAGER_ON_A_VIEW = (
    "_ReparametrizeModule if torch.compiler.is_dynamo_compiling() else _fxtl_view(HERE)"
)
_UNLESS_SPLIT = """
if torch.compiler.is_dynamo_compiling() or not (_fxtl_split and _fxtl_assign(self, {})):
    BODY
"""
_IN_THE_DICT = """
if isinstance(var, variables.UserDefinedObjectVariable) and _fxtl_is_plain(var, name):
    {}.append(_fxtl_assignment(cg, var, name, value))
    side_effect_occurred = True
else:
    BODY
"""


def whole_model_view(model: Any, **options: bool) -> AbstractContextManager[None]:
    if not others_may_compute() or not isinstance(model, torch.nn.Module):
        return nullcontext()
    return _views.opened(model, _reach.all_modules(model), **options)


def _view_for_swap(accessor: Any, tensors: Any) -> AbstractContextManager[None]:
    if not others_may_compute() or not isinstance(accessor.module, torch.nn.Module):
        return nullcontext()
    return _views.opened(accessor.module, _reach.modules_holding(accessor, tensors))


def _on_a_view(manager: Any) -> Any:
    @contextmanager
    def swap(model: Any, tensors: Any, **options: Any) -> Iterator[None]:
        stock = manager(model, tensors, **options)
        with _view_for_swap(stock.accessor, stock.untied_parameters_and_buffers), stock:
            yield

    return swap if others_may_compute() else manager


@PATCH.step("torch.nn.utils.stateless")
def swaps(target: Target) -> None:
    if target.has("_ReparametrizeModule"):  # torch 2.6 makes the swap in an object that it returns
        edit = substitute("_ReparametrizeModule", by=_MANAGER_ON_A_VIEW)
        target.edit("_reparametrize_module", edit, view=_on_a_view)
    else:
        swap = require("accessor.swap_tensors_dict(untied_parameters_and_buffers)")
        edits = require("yield"), swap, surround("try: ...\nfinally: ...", by=_ON_A_VIEW)
        target.edit("_reparametrize_module", *edits, view_for_swap=_view_for_swap)
    target.declare("torch.nn.Module.__getattribute__", "is defined on a swapped model's classes")


@PATCH.step("torch")
def assignments(target: Target) -> None:
    home = target.other("torch.nn.modules.module")
    home.provide(split=_dicts.common, assign=_views.assign)
    for method, arguments in (("__setattr__", "name, value"), ("__delattr__", "name")):
        edit = surround(f"super().{method}()", by=_UNLESS_SPLIT.format(arguments))
        home.edit(f"Module.{method}", edit)


@PATCH.step("torch._dynamo.convert_frame")
def frames(target: Target) -> None:
    edits = prologue("_fxtl_before_a_compile()"), wrap_body(under("_fxtl_dynamo"))
    target.provide(before_a_compile=_dicts.before_a_compile, dynamo=DYNAMO)
    target.edit("ConvertFrameAssert.__call__", *edits)


@PATCH.step("torch._dynamo.side_effects")
def traced_assignments(target: Target) -> None:
    """Dynamo refuses to trace `self.x = …` on a class that has a hook for reads, such as ours."""
    hook = 'inspect.getattr_static(cls, "__getattribute__", None)'
    edit = substitute(hook, by="_fxtl_without_hook(HERE)")
    name = "SideEffects.cls_supports_mutation_side_effects"
    target.edit(name, edit, without_hook=_dicts.without_hook)
    # The compiled code would then assign with `object.__setattr__`, in the installed dict.
    later = "ctx.suffixes" if target.has("SideEffectReplayContext") else "suffixes"
    target.provide(is_plain=compiled_code.is_plain_attribute, assignment=compiled_code.assignment)
    branch = "if isinstance() and var.needs_slow_setattr(): ..."
    edit = surround(branch, by=_IN_THE_DICT.format(later))
    target.edit_naming("needs_slow_setattr", require("cg(value)"), require(f"{later}.append"), edit)


@PATCH.step("torch._dynamo.utils")
def compiled_changes_of_a_dict(target: Target) -> None:
    """Compiled code calls these two where the forward has changed `self.__dict__` itself."""
    real = 'object.__getattribute__(obj, "__dict__")'
    edit = substitute(real, by="obj.__dict__ if id(obj) in _fxtl_split else HERE")
    for verb, since in (("setattr", (2, 8)), ("delattr", (2, 13))):
        if target.has_feature(name := f"object_{verb}_ignore_descriptor", since):
            target.edit(name, edit, split=_dicts.common)


@PATCH.step("torch._dynamo.guards")
def guards(target: Target) -> None:
    target.provide(dict_of=compiled_code.guarding_dict, member=compiled_code.guarding_attribute)
    for method, manager, value in (
        ("getattr_on_nn_module", "base_guard_manager", "base_example_value"),
        ("NOT_PRESENT_IN_GENERIC_DICT", "base_manager", "val"),
    ):
        by = f"_fxtl_dict_of({manager}, {value})"
        edits = require(value), substitute(f"{manager}.get_generic_dict_manager", by=by)
        target.edit(f"GuardBuilder.{method}", *edits)
    if target.has_feature("generic_getattr_manager", since=(2, 8)):
        by = "_fxtl_member(base_guard_manager, base_example_value)"
        edit = substitute("base_guard_manager.generic_getattr_manager", by=by)
        target.edit("GuardBuilder.get_guard_manager_from_source", edit)


@PATCH.step("torch.onnx.utils")
@PATCH.step("torch.onnx._internal.torchscript_exporter.utils", since=(2, 9))
def onnx_mode(target: Target) -> None:
    if not target.source.mentions("def _export"):
        raise NotNeeded("the exporter has moved to a package of its own")
    target.edit("_export", within("_fxtl_model_view(model)"), model_view=whole_model_view)
