"""Puts a kernel in front of each operator that draws, so that every draw reaches `access.draw`.

The kernels are registered when there is first something to keep apart, and never removed. Adding
one where the dispatcher used to fall through is safe while other threads dispatch. Removing one is
not, even at exit.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import torch

from .._state import shared_changes
from .devices import CPU, ON_CPU, device

_C = torch._C
_key_of = getattr(_C.DispatchKeySet, "raw_repr", repr)  # a DispatchKeySet has no hash

# Attention and dropout draw on a GPU without taking a generator.
_FUSED = (
    "native_dropout",
    "_flash_attention_forward",
    "_efficient_attention_forward",
    *(f"_scaled_dot_product_{kind}_attention" for kind in ("flash", "efficient", "cudnn")),
)

_libraries: list[Any] = []
# For a set of dispatch keys: those that are still to come, and the kind of device they lead to.
_routes: dict[object, tuple[Any, str]] = {}


def _route(keys: Any) -> tuple[Any, str]:
    remaining = keys & _C._dispatch_keyset_full_after(_C.DispatchKey.BackendSelect)
    # The Python dispatcher, which is on in much of a compile, stays in every set.
    backend = remaining.remove(_C.DispatchKey.PythonDispatcher).highestPriorityTypeId()
    return _routes.setdefault(_key_of(keys), (remaining, backend.name))


def _kernel(operator: Any, draw: Callable[..., Any]) -> Callable[..., Any]:
    names = [argument.name for argument in operator._schema.arguments]
    position, rate = ([*names, name].index(name) for name in ("generator", "dropout_p"))
    takes_generator, redispatch = "generator" in names, operator._handle.redispatch_boxed
    default, no_torch_function = ON_CPU.real._cdata, _C.DisableTorchFunction

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        remaining, backend = _routes.get(_key_of(keys)) or _route(keys)
        # An argument that has its default value is left out, if it is the last or a keyword.
        given = args[position] if len(args) > position else kwargs.get("generator")

        def run(generator: Any) -> Any:
            if generator is None:
                return redispatch(remaining, *args, **kwargs)
            return redispatch(remaining, *args[:position], **kwargs | {"generator": generator})

        with no_torch_function():  # that has had its turn
            if backend == "CPU" and takes_generator and (given is None or given._cdata == default):
                return draw(ON_CPU, CPU, run, operator, args)
            if backend == "CUDA" and (rate == len(names) or any(args[rate : rate + 1])):
                tensors = (v for v in (*args, *kwargs.values()) if getattr(v, "is_cuda", False))
                place = device(index := next(tensors).device.index)
                is_default = given is None or given._cdata == place.real._cdata
                if is_default and not torch.cuda.is_current_stream_capturing():
                    return draw(place, index, run, operator, args)
            return redispatch(remaining, *args, **kwargs)

    return kernel


def _drawing_operators() -> list[Any]:
    has_kernel, found = _C._dispatch_has_kernel_for_dispatch_key, []
    backends = ["CPU", "CUDA"] if _C._has_cuda else ["CPU"]
    for name in {
        n for key in backends for n in _C._dispatch_get_registrations_for_dispatch_key(key)
    }:
        base, _, overload = name.removeprefix("aten::").partition(".")
        if not name.startswith("aten::"):
            continue
        is_fused = _C._has_cuda and base in _FUSED and not overload
        # Printing a schema takes a fraction of the time that listing its arguments does.
        draws = is_fused or "Generator? generator" in str(_C._get_schema(f"aten::{base}", overload))
        if draws and not has_kernel(name, "BackendSelect"):
            found.append(getattr(getattr(torch.ops.aten, base), overload or "default"))
    return found


def register(draw: Callable[..., Any]) -> None:
    with shared_changes.lock:
        if not _libraries:
            _libraries.append(library := _C._dispatch_library("IMPL", "aten", ""))
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))  # so that it outlives Python
            for operator in _drawing_operators():
                name = operator.name().removeprefix("aten::")
                library.impl(name, _C.DispatchKey.BackendSelect, _kernel(operator, draw), True)
