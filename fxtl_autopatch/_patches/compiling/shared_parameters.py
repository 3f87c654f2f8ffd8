"""Export, AOTAutograd and `functional_call` swap other tensors into the user's own model.

Another thread that runs, trains or saves the model meanwhile gets those tensors, and its updates
are lost when the old ones come back. The TorchScript ONNX exporter does the same to `training`.
Beside other threads, each now works on a view of the model that other threads do not see.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from ..._errors import NotNeeded
from ..._rewrite.edits import prologue, require, substitute, within, wrap_body
from ..._rewrite.target import Target
from ..._state.threads import has_company
from ..._torch.callers import calling_module
from ..._torch.compile_lock import DYNAMO
from ..._torch.module_views import Table, copies, own_view

# Dynamo, where it traces `functional_call`, is to see only torch's code.
_ON_A_VIEW = """
if torch.compiler.is_dynamo_compiling():
    BODY
else:
    with _fxtl_swapping(module, parameters_and_buffers):
        BODY
"""
_MANAGER_ON_A_VIEW = (
    "_ReparametrizeModule if torch.compiler.is_dynamo_compiling() else _fxtl_view(HERE)"
)
# In these, torch's own layers keep tensors that they derive from their parameters in each call.
_DERIVED = ("_flat_weights", "_flat_weight_refs", "weight")
# These record no operator of another thread's, so their stand-ins are of no use to a helper.
_TRACERS = ("torch.export.", "torch._export", "torch._functorch._aot", "torch._functorch.aot")


def _swapping(model: Any, tensors: Any) -> AbstractContextManager[None]:
    if not has_company() or not isinstance(model, torch.nn.Module):
        return nullcontext()
    modules = dict(torch.nn.Module.named_modules(model, remove_duplicate=False))
    distinct = {id(module): module for module in modules.values()}.values()
    swapped = [(modules.get(path), name) for path, _, name in (n.rpartition(".") for n in tensors)]
    attributes = [
        (module, name, type(module))
        for module, name in (*swapped, *((m, name) for m in distinct for name in _DERIVED))
        if module is not None and name in vars(module) and not hasattr(type(module), name)
    ]
    is_a_trace = calling_module("torch.nn.utils.stateless").startswith(_TRACERS)
    return own_view(distinct, attributes, for_helpers=not is_a_trace)


def _on_a_view(manager: Any) -> Any:
    @contextmanager
    def swap(model: Any, tensors: Any, **options: Any) -> Iterator[None]:
        with _swapping(model, tensors), manager(model, tensors, **options):
            yield

    return swap if has_company() else manager


def swaps(target: Target) -> None:
    if target.has("_ReparametrizeModule"):  # torch 2.6 makes the swap in an object that it returns
        edit = substitute("_ReparametrizeModule", by=_MANAGER_ON_A_VIEW)
        target.edit("_reparametrize_module", edit, view=_on_a_view)
    else:
        edits = require("yield"), wrap_body(_ON_A_VIEW)
        target.edit("_reparametrize_module", *edits, swapping=_swapping)
    target.declare("Module._parameters and _buffers", "are per-thread dicts during a swap")
    target.count(copies)


def _plain(value: Any) -> Any:
    return value.show_to_guards() if type(value) is Table else value


def tracing(target: Target) -> None:
    target.edit("VariableBuilder.__call__", prologue("value = _fxtl_plain(value)"), plain=_plain)


@contextmanager
def _own_mode(model: Any) -> Iterator[None]:
    if not has_company() or not isinstance(model, torch.nn.Module):
        yield
        return
    flags = [(module, "training", torch.nn.Module) for module in model.modules()]
    # No compile may meet the descriptor on nn.Module, for it would break its graph there for good.
    with DYNAMO.mutex(), DYNAMO.held(), own_view((), flags):
        yield


def onnx_mode(target: Target) -> None:
    if not target.source.mentions("def _export"):
        raise NotNeeded("the exporter has moved to a package of its own")
    target.edit("_export", within("_fxtl_own_mode(model)"), own_mode=_own_mode)
    target.declare("torch.nn.Module.training", "is a descriptor during a TorchScript ONNX export")
