"""Puts a kernel in front of each operator that draws, so that every draw reaches `access.draw`.

The kernels are registered when there is first something to keep apart, and never removed. Adding
one where the dispatcher used to fall through is safe while other threads dispatch. Removing one is
not, even at exit.
"""

import ctypes
import re
from collections.abc import Callable
from typing import Any

import torch

from .._state import shared_changes
from .devices import CPU, ON_CPU, device

_C = torch._C
_key_of = getattr(_C.DispatchKeySet, "raw_repr", repr)  # a DispatchKeySet has no hash

is_routing = False  # until then, torch's own code runs on its own generators
before_routing: list[Callable[[], None]] = []  # each may be called more than once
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
            if backend.endswith("CUDA") and (rate == len(names) or any(args[rate : rate + 1])):
                # There is none if a GPU's generator is given to a draw on the CPU.
                tensors = [v for v in (*args, *kwargs.values()) if getattr(v, "is_cuda", False)]
                if tensors and not torch.cuda.is_current_stream_capturing():
                    place = device(index := tensors[0].device.index)
                    if given is None or given._cdata == place.real._cdata:
                        return draw(place, index, run, operator, args)
            return redispatch(remaining, *args, **kwargs)

    return kernel


def _draws(name: str, schema: str) -> bool:
    """Dropout and attention draw on a GPU without taking a generator. An operator that is given
    attention's seed, as its backward is, only repeats a draw."""
    if "Generator? generator" in schema:
        return True
    if not _C._has_cuda:
        return False
    arguments, _, results = schema.partition(" -> ")
    if " dropout_p" in arguments and "Tensor" in results:
        return not re.search(r" (philox_seed|rng_state|seed)\b", arguments)
    return name == "aten::native_dropout"


def _operators_without_our_kernel() -> list[Any]:
    has_kernel, found = _C._dispatch_has_kernel_for_dispatch_key, []
    backends = ["CPU", "CUDA"] if _C._has_cuda else ["CPU"]
    for name in {
        n for key in backends for n in _C._dispatch_get_registrations_for_dispatch_key(key)
    }:
        base, _, overload = name.removeprefix("aten::").partition(".")
        if not name.startswith("aten::"):
            continue
        # Printing a schema takes a fraction of the time that listing its arguments does.
        schema = str(_C._get_schema(f"aten::{base}", overload))
        if _draws(name, schema) and not has_kernel(name, "BackendSelect"):
            found.append(getattr(getattr(torch.ops.aten, base), overload or "default"))
    return found


def register(draw: Callable[..., Any]) -> None:
    """After an interrupt, the next call registers the kernels that are still missing."""
    library = _C._dispatch_library("IMPL", "aten", "")
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))  # so that it outlives Python
    for operator in _operators_without_our_kernel():
        name = operator.name().removeprefix("aten::")
        library.impl(name, _C.DispatchKey.BackendSelect, _kernel(operator, draw), True)


def start_routing() -> None:
    global is_routing
    if not is_routing:
        with shared_changes.lock:
            for prepare in () if is_routing else before_routing:
                prepare()
            is_routing = True
