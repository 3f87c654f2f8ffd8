"""The places that read the default dtype, or notice a mode, where no torch function mode sees it.

While any thread imitates a dtype, each is changed so that it answers that thread as torch would if
the dtype were real. TorchScript cannot be, so it raises an error where it would go wrong.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from fxtl_autopatch._state import shared_changes
from fxtl_autopatch._state.namespaces import module_class
from fxtl_autopatch._state.slots import Slot

from .traced import (
    FACTORIES,
    FROM_DATA,
    FROM_NUMBERS,
    Imitation,
    explanation,
    finfo_for,
    getter_for,
    range_for,
    real_default,
)

# These compare torch's functions by identity, or fill tables with them, so they get the real ones.
_TABLE_MAKERS = (
    *("torch._dynamo.trace_rules", "torch._dynamo.variables.torch", "torch.overrides"),
    *("torch._dynamo.utils", "torch._dynamo.variables.builder", "torch._dynamo.variables.constant"),
    *("torch.jit._builtins", "torch.utils._device"),
)
_KEEP_NEW = ("torch._dynamo.polyfills.tensor", "torch.overrides")  # likewise, `Tensor.__new__`

mode = Slot(None)  # the Imitation that is on this thread's stack


def imitated() -> Any:
    return getattr(mode.get(), "dtype", None)


def seen() -> Any:
    return imitated() or real_default()


def _own_function(name: str, make: Callable[[str], Any]) -> property:
    """A module's function, or what `make(the module that asks for it)` gives in its place. Only the
    stack says who asks, for a read of an attribute carries nothing else."""

    def get(module: Any) -> Any:
        own = imitated() is not None and make(str(sys._getframe(1).f_globals.get("__name__")))
        return own or vars(module)[name]

    return property(get, lambda module, value: vars(module).__setitem__(name, value))


def _for_the_dtype(maker: Callable[..., Any]) -> Callable[[str], Any]:
    cached = functools.cache(maker)  # so that a guard on the function goes on passing
    return lambda reader: reader not in _TABLE_MAKERS and cached(imitated(), seen)


def _has_torch_function(arguments: Any) -> bool:
    """Any mode makes nn.Transformer leave its fast path, whose results differ where it pads."""
    modes = torch.overrides._get_current_function_mode_stack()
    if list(map(type, modes)) != [Imitation]:
        return bool(torch._C._has_torch_function(arguments))
    with torch.overrides._pop_mode_temporarily():
        return bool(torch._C._has_torch_function(arguments))


def _for_layers(reader: str) -> Any:
    return reader.startswith("torch.nn.modules.") and _has_torch_function


@functools.cache
def _torch_class(base: Any) -> type:
    makers = {"get_default_dtype": getter_for, "finfo": finfo_for, "range": range_for}
    return module_class(base, {n: _own_function(n, _for_the_dtype(m)) for n, m in makers.items()})


@functools.cache
def _overrides_class(base: Any) -> type:
    name = "has_torch_function"
    return module_class(base, {name: _own_function(name, _for_layers)})


def _new(kind: Any, *args: Any, **kwargs: Any) -> Any:
    """No mode sees `torch.Tensor(2, 3)` or `torch.Tensor([1.0])`. The method `new` takes the same
    arguments, and has its tensor's dtype. `torch.Tensor(x)` is an alias, with the dtype of `x`."""
    given = [*args, *kwargs.values()]
    if len(given) == 1 and torch.is_tensor(given[0]):
        return torch._C.TensorBase.__new__(kind, *args, **kwargs)
    with torch._C.DisableTorchFunction():
        made = torch.empty(0, dtype=imitated()).new(*args, **kwargs)
        return made if kind is torch.Tensor else torch.Tensor._make_subclass(kind, made)


class _OwnNew:
    """Stands in for `Tensor.__new__`, and is torch's own to a thread that imitates nothing."""

    def __get__(self, tensor: Any, kind: Any = None) -> Any:
        if imitated() is None or sys._getframe(1).f_globals.get("__name__") in _KEEP_NEW:
            return torch._C.TensorBase.__new__
        return _new


def with_own_dtype(parts: Any) -> Any:
    """No mode sees `nested_tensor` turn its parts into tensors, so this does that beforehand."""
    if imitated() is None or type(parts) is not list:
        return parts
    return [part if torch.is_tensor(part) else torch.tensor(part, device="cpu") for part in parts]


def with_factories(shown: set[Any]) -> set[Any]:
    """The functions that Dynamo shows to a mode. Torch 2.11 leaves out most of the factories."""
    if imitated() is None:
        return shown
    from torch.utils._device import _device_constructors

    return shown | {*_device_constructors()}


def is_only_for_the_imitation(tracer: Any, args: Any, kwargs: Any) -> bool:
    """Whether Dynamo is about to show `torch.cond` or its kin to the imitation, and to no tensor
    subclass. That would take the mode off the stack while their bodies are traced."""
    modes = imitated() and tracer.symbolic_torch_function_state.mode_stack
    if not modes or type(modes[-1].value) is not Imitation:
        return False
    dynamo = sys.modules["torch._dynamo.variables.torch_function"]
    return not any(map(dynamo.has_torch_function, dynamo._get_all_args(args, kwargs)))


def _uses_the_default(block: Any) -> bool:
    """Whether this TorchScript graph makes a tensor without naming its dtype."""
    for node in block.nodes():
        name = node.kind().removeprefix("aten::")
        has_floats = any("float" in str(value.type()) for value in node.inputs())
        if name in FACTORIES or (has_floats and name in (*FROM_NUMBERS, *FROM_DATA)):
            names = [argument.name for argument in torch._C.parse_schema(node.schema()).arguments]
            if "dtype" in names and str(node.inputsAt(names.index("dtype")).type()) == "NoneType":
                return True
        if any(map(_uses_the_default, node.blocks())):
            return True
    return False


def _refusing(stock: Callable[..., Any]) -> Callable[..., Any]:
    def call(script: Any, /, *args: Any, **kwargs: Any) -> Any:
        if imitated() not in (None, real_default()) and _uses_the_default(script.inlined_graph):
            trouble = f"which TorchScript would use in {script.name}()"
            raise RuntimeError(explanation(imitated(), trouble))
        return stock(script, *args, **kwargs)

    return call


def prepare() -> shared_changes.Change:
    assignment, overrides = shared_changes.assignment, torch.overrides
    scripts = torch._C.ScriptFunction, torch._C.ScriptMethod
    return shared_changes.together(
        assignment(torch, "__class__", _torch_class(torch.__class__)),
        assignment(overrides, "__class__", _overrides_class(overrides.__class__)),
        assignment(torch.Tensor, "__new__", _OwnNew()),
        *(assignment(kind, "__call__", _refusing(kind.__call__)) for kind in scripts),
    )
