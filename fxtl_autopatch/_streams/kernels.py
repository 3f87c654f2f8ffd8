"""Puts a kernel in front of each operator that takes a generator. Every CPU draw ends in one.

The kernels are registered when there is first something to keep apart, and never removed. Adding
one where the dispatcher used to fall through is safe while other threads dispatch. Removing one is
not, even at exit.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import torch

from .._state import shared_changes
from .._state.slots import Slot
from .stream import DEFAULT

_C = torch._C
_key_of = getattr(_C.DispatchKeySet, "raw_repr", repr)  # a DispatchKeySet has no hash

# Runs a draw, which is given as a function of the generator to draw from.
Router = Callable[[Callable[[Any], Any]], Any]
GpuRouter = Callable[[int, Callable[[Any], Any]], Any]

# Attention and dropout draw on a GPU without taking a generator.
_FUSED = (
    "native_dropout",
    "_flash_attention_forward",
    "_efficient_attention_forward",
    *(f"_scaled_dot_product_{kind}_attention" for kind in ("flash", "efficient", "cudnn")),
)

registered = False
_fused_registered = False
before_gpu_draw = Slot(None)  # a function of the GPU's index, for a thread that wants to know
_routes: dict[object, tuple[Any, Any]] = {}


def _kernel(operator: Any, route: Router | None, route_gpu: GpuRouter) -> Callable[..., Any]:
    position = [*(a.name for a in operator._schema.arguments), "generator"].index("generator")
    redispatch, cpu, cuda = (
        operator._handle.redispatch_boxed,
        _C.DispatchKey.CPU,
        _C.DispatchKey.CUDA,
    )

    def draw(keys: Any, *args: Any, **kwargs: Any) -> Any:
        remaining, backend = _routes.get(_key_of(keys)) or _route(keys)
        # Where the generator is positional it comes last, and is left out if it is None.
        given = args[position] if len(args) > position else kwargs.get("generator")

        def draw_from(generator: Any) -> Any:
            kwargs["generator"] = None if generator is DEFAULT else generator
            return redispatch(remaining, *args[:position], **kwargs)

        with _C.DisableTorchFunction():  # that has had its turn
            if route and backend == cpu and (given is None or given._cdata == DEFAULT._cdata):
                return route(draw_from)
            if backend == cuda and given is None:
                tensors = (v for v in (*args, *kwargs.values()) if getattr(v, "is_cuda", False))
                index = next(tensors).device.index
                if tell := before_gpu_draw.get():
                    tell(index)
                return route_gpu(index, lambda _: redispatch(remaining, *args, **kwargs))
            return redispatch(remaining, *args, **kwargs)

    return draw


def _route(keys: Any) -> tuple[Any, Any]:
    """The dispatch keys that are still to come, and the backend that they lead to."""
    remaining = keys & _C._dispatch_keyset_full_after(_C.DispatchKey.BackendSelect)
    return _routes.setdefault(_key_of(keys), (remaining, remaining.highestPriorityTypeId()))


def _drawing_operators() -> list[Any]:
    has_kernel = _C._dispatch_has_kernel_for_dispatch_key
    found = []
    for name in _C._dispatch_get_registrations_for_dispatch_key("CPU"):
        base, _, overload = name.partition(".")
        if not base.startswith("aten::") or has_kernel(name, "BackendSelect"):
            continue
        if any(a.name == "generator" for a in _C._get_schema(base, overload).arguments):
            found.append(getattr(getattr(torch.ops.aten, base[6:]), overload or "default"))
    return found


def _put_in_front(operators: list[Any], route: Router | None, route_gpu: GpuRouter) -> None:
    library = _C._dispatch_library("IMPL", "aten", "")
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))  # so that it outlives Python's exit
    for operator in operators:
        name, kernel = operator.name().removeprefix("aten::"), _kernel(operator, route, route_gpu)
        library.impl(name, _C.DispatchKey.BackendSelect, kernel, True)


def register(route: Router, route_gpu: GpuRouter) -> None:
    global registered
    with shared_changes.lock:
        if not registered:
            _put_in_front(_drawing_operators(), route, route_gpu)
            registered = True


def register_fused(route_gpu: GpuRouter) -> None:
    global _fused_registered
    with shared_changes.lock:
        if not _fused_registered:
            names = [name for name in _FUSED if hasattr(torch.ops.aten, name)]
            _put_in_front([getattr(torch.ops.aten, n).default for n in names], None, route_gpu)
            _fused_registered = True
