"""`nn.DataParallel` of a compiled model raises and empties that model, or runs the first GPU's
weights in every thread.

A replica is a shallow copy, whose compiled functions are still bound to the original. Now each
replica runs compiled code on its own weights.

`torch.compile(DataParallel(model))` runs its replicas eagerly, since Dynamo is on only in the
calling thread. That stays so, with a warning. If they were compiled, they would refuse a second
derivative and draw other dropout masks.

Compiled code makes `features.append(x)` by writing the whole list back, so replicas would drop each
other's items. A function that changes an object which they share therefore runs eagerly.
"""

import sys
from functools import cache
from types import FunctionType, MethodType
from typing import Any

import torch

from fxtl_autopatch._errors import warn
from fxtl_autopatch._rewrite.edits import prologue, substitute, surround, within, wrap_body
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state.blocks import Switch

PATCH = Patch("DataParallel breaking a compiled model", needs=())

_in_replicas = Switch(False)


def _dynamo() -> Any:
    return sys.modules["torch._dynamo.eval_frame"]


def _to_copy(module: Any) -> Any:
    """`torch.compile(model)` passes every assignment on to the model, so its replicas are built as
    plain modules."""
    if not isinstance(module, _dynamo().OptimizedModule):
        return module
    plain = torch.nn.Module.__new__(torch.nn.Module)
    vars(plain).update(vars(module))
    return plain


def _compiled_method(value: object) -> tuple[Any, MethodType] | None:
    """If this is `torch.compile(a bound method)`, the compiler and the method."""
    if type(value) is not FunctionType or value.__globals__ is not vars(_dynamo()):
        return None
    method: Any = getattr(value, "_torchdynamo_orig_callable", None)
    if getattr(method, "__globals__", None) is vars(_dynamo().external_utils):
        method = getattr(method, "__wrapped__", None)  # Dynamo gives torch's own a frame to compile
    cells = dict(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True))
    if type(method) is not MethodType or "self" not in cells:
        return None
    return cells["self"].cell_contents, method


def _bind(originals: list[Any], copies: list[list[Any]]) -> None:
    """Lead what is compiled to the replicas. `copies` has a list like `originals` for each GPU."""
    positions = {id(module): position for position, module in enumerate(originals)}
    for position, module in reversed(list(enumerate(originals))):
        if isinstance(module, _dynamo().OptimizedModule):
            for replicas in copies:
                replicas[position].__class__ = type(module)
                replicas[position]._initialize()
            continue
        for name, value in list(vars(module).items()):
            if (found := _compiled_method(value)) and id(found[1].__self__) in positions:
                compiler, method = found
                for replicas in copies:
                    own = MethodType(method.__func__, replicas[positions[id(method.__self__)]])
                    vars(replicas[position])[name] = compiler(own)


# Inside a compiled call, Dynamo would compile the code that starts the threads, anew at each step.
_WITHOUT_DYNAMO = """
_fxtl_callback = _fxtl_set_callback(None)
try:
    if _fxtl_callback and len(modules) > 1:
        _fxtl_say_that_replicas_are_eager()
    else:
        _fxtl_set_callback(_fxtl_callback)
    BODY
finally:
    _fxtl_set_callback(_fxtl_callback)
"""


@cache
def _say_that_replicas_are_eager() -> None:
    warn(
        "torch.compile around a DataParallel does not compile its replicas. To have them compiled, "
        "write DataParallel(torch.compile(model))."
    )


def _before_a_change(variable: Any) -> None:
    """Dynamo is tracing a change to this object. One that has no source was made in the trace."""
    is_shared = _in_replicas.get() and getattr(variable, "source", None) is not None
    if is_shared and not _is_replicated(vars(variable).get("value")):
        tracing = sys.modules["torch._dynamo.symbolic_convert"].InstructionTranslator.current_tx()
        if not tracing.one_graph:  # which would make this an error
            raise torch._dynamo.exc.SkipFrame("it changes an object that replicas share")


@PATCH.step("torch._dynamo.side_effects")
def changes(target: Target) -> None:
    edit = prologue("_fxtl_before_a_change(item)")
    target.edit("SideEffects.check_allowed_side_effect", edit, before_a_change=_before_a_change)


def _is_replicated(module: Any) -> bool:
    """Torch 2.4 compiles for one module object, unless it is dynamic. Each step has new ones."""
    if isinstance(module, torch.nn.DataParallel):
        return len(module.device_ids) > 1
    return isinstance(module, torch.nn.Module) and "_is_replica" in vars(module)


@PATCH.step("torch._dynamo.eval_frame")
def apply(target: Target) -> None:
    """Nothing is compiled before Dynamo is imported, so `import torch` need not pay for this."""
    target.get("OptimizedModule._initialize")
    target.other("torch.nn.parallel.replicate").edit(
        "replicate",
        substitute(
            "module._replicate_for_data_parallel()",
            by="_fxtl_to_copy(module)._replicate_for_data_parallel()",
        ),
        surround(
            "return [... for j in range(num_replicas)]",
            by="_fxtl_bind(modules, module_copies)\nBODY",
        ),
        to_copy=_to_copy,
        bind=_bind,
    )
    target.other("torch.nn.parallel.parallel_apply").edit(
        "parallel_apply",
        within("_fxtl_in_replicas.open(value=True, for_helpers=True)"),
        wrap_body(_WITHOUT_DYNAMO),
        in_replicas=_in_replicas,
        set_callback=torch._C._dynamo.eval_frame.set_eval_frame,
        say_that_replicas_are_eager=_say_that_replicas_are_eager,
    )
    if target.version < (2, 5):
        edit = prologue("if _fxtl_is_replicated(obj): return True")
        guard = target.other("torch._dynamo.mutation_guard")
        guard.edit("is_dynamic_nn_module", edit, is_replicated=_is_replicated)
