"""A thread that runs, trains or saves a model gets stand-ins that another thread has put in it.

Export, AOTAutograd and `functional_call` swap other tensors into the user's own model, and updates
that are made meanwhile are lost when the old ones come back. The TorchScript ONNX exporter does the
same to `training`. Now each works on a view of the model that other threads do not see.

Another thread's first read of a model cannot be seen in advance, and it may not be made to wait,
for the swapped forward may be waiting for it. So there is a view beside any living thread.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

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
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state.company import others_may_compute
from fxtl_autopatch._steps.patch import Patch
from fxtl_autopatch._torch import module_dicts
from fxtl_autopatch._torch.compile_lock import DYNAMO
from fxtl_autopatch._torch.module_views import own_view

PATCH = Patch("a shared model holding another thread's stand-ins", needs=("autograd_threads",))

# Dynamo, where it traces `functional_call` or an assignment, is to see only torch's code.
_ON_A_VIEW = """
if torch.compiler.is_dynamo_compiling():
    BODY
else:
    with _fxtl_view_of(module):
        BODY
"""
_MANAGER_ON_A_VIEW = (
    "_ReparametrizeModule if torch.compiler.is_dynamo_compiling() else _fxtl_view(HERE)"
)
_UNLESS_IN_A_VIEW = """
if torch.compiler.is_dynamo_compiling() or not (_fxtl_public and _fxtl_write(self, {})):
    BODY
"""


def view_of(model: Any, **options: bool) -> AbstractContextManager[None]:
    if not others_may_compute() or not isinstance(model, torch.nn.Module):
        return nullcontext()
    return own_view(model, **options)


def _on_a_view(manager: Any) -> Any:
    @contextmanager
    def swap(model: Any, tensors: Any, **options: Any) -> Iterator[None]:
        with view_of(model), manager(model, tensors, **options):
            yield

    return swap if others_may_compute() else manager


@PATCH.step("torch.nn.utils.stateless")
def swaps(target: Target) -> None:
    if target.has("_ReparametrizeModule"):  # torch 2.6 makes the swap in an object that it returns
        edit = substitute("_ReparametrizeModule", by=_MANAGER_ON_A_VIEW)
        target.edit("_reparametrize_module", edit, view=_on_a_view)
    else:
        edits = require("yield"), require("parameters_and_buffers"), wrap_body(_ON_A_VIEW)
        target.edit("_reparametrize_module", *edits, view_of=view_of)
    target.declare("torch.nn.Module.__getattribute__", "is defined on a swapped model's classes")
    target.count(module_dicts.kept_apart)


@PATCH.step("torch")
def assignments(target: Target) -> None:
    home = target.other("torch.nn.modules.module")
    home.provide(public=module_dicts.public, write=module_dicts.write)
    for method, arguments in (("__setattr__", "name, value"), ("__delattr__", "name")):
        edit = surround(f"super().{method}()", by=_UNLESS_IN_A_VIEW.format(arguments))
        home.edit(f"Module.{method}", edit)


@PATCH.step("torch._dynamo.convert_frame")
def frames(target: Target) -> None:
    edits = prologue("_fxtl_before_a_compile()"), wrap_body(under("_fxtl_dynamo"))
    showing = module_dicts.before_a_compile
    target.edit("ConvertFrameAssert.__call__", *edits, before_a_compile=showing, dynamo=DYNAMO)


@PATCH.step("torch._dynamo.side_effects")
def traced_assignments(target: Target) -> None:
    """Dynamo refuses to trace `self.x = …` on a class that has a hook for reads, such as ours."""
    hook = 'inspect.getattr_static(cls, "__getattribute__", None)'
    edit = substitute(hook, by="_fxtl_without_hook(HERE)")
    name = "SideEffects.cls_supports_mutation_side_effects"
    target.edit(name, edit, without_hook=module_dicts.without_hook)


def _own_dicts_for_guards() -> None:
    if own := module_dicts.own_dicts.get():
        module_dicts.make_real(own)


@PATCH.step("torch._dynamo.eval_frame")
def compiled_calls(target: Target) -> None:
    """Another thread's compile may have put its own dicts on the model since the swap began."""
    target.only_with("_callback_from_stance", since=(2, 6))
    edit = prologue("if _fxtl_public: _fxtl_own_dicts()")
    target.edit(
        "_callback_from_stance", edit, public=module_dicts.public, own_dicts=_own_dicts_for_guards
    )


@PATCH.step("torch.onnx.utils")
@PATCH.step("torch.onnx._internal.torchscript_exporter.utils", since=(2, 9))
def onnx_mode(target: Target) -> None:
    if not target.source.mentions("def _export"):
        raise NotNeeded("the exporter has moved to a package of its own")
    target.edit("_export", within("_fxtl_view_of(model, real=False)"), view_of=view_of)
