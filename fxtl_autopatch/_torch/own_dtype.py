"""Gives one thread a default dtype of its own, and leaves the one in C++ alone."""

import functools
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .._state import helpers, shared_changes
from .._state.namespaces import module_class
from .._state.slots import Slot
from .._traced.dtype_mode import Imitation, getter_for, real_default

# These fill tables of torch's functions, which must hold the real one.
_TABLE_MAKERS = ("torch._dynamo.trace_rules", "torch._dynamo.variables.torch", "torch.overrides")

mode = Slot(None)  # the Imitation that is on this thread's stack
_made_here = Slot(None)  # what ends it, unless it is that of the thread that this one helps


def imitated() -> Any:
    return getattr(mode.get(), "dtype", None)


def seen() -> Any:
    return imitated() or real_default()


def imitate(dtype: Any) -> None:
    """From now on this thread has that dtype. With None it has the process's again."""
    if (end := _made_here.get()) is None:
        if dtype is None and imitated() is None:
            return
        imitation = Imitation()
        _put_on_stack(imitation)
        shared_changes.hold(__name__, id(imitation), _prepare)
        helpers.follow_helpers(helpers.FOR_GOOD)
        helpers.surroundings.set(functools.partial(_sharing, imitation))
        # The finalizer is for a thread that ends without putting its dtype back.
        _made_here.set(
            end := weakref.finalize(imitation, shared_changes.release, __name__, id(imitation))
        )
    mode.get().dtype = dtype
    if dtype is None:
        _put_on_stack(None)
        helpers.surroundings.set(None)
        _made_here.set(None)
        end()


@contextmanager
def _sharing(imitation: Imitation) -> Iterator[None]:
    """Surrounds the work of a helper."""
    outer = mode.get()
    with (
        _made_here.set_to(None),
        helpers.surroundings.set_to(functools.partial(_sharing, imitation)),
    ):
        try:
            _put_on_stack(imitation)
            yield
        finally:
            _put_on_stack(outer)


def _put_on_stack(imitation: Imitation | None) -> None:
    """It goes under the modes of `with` blocks, which pop from the top, and over the default
    device's, which torch expects at the bottom."""
    modes = [torch.overrides._pop_mode() for _ in range(torch._C._len_torch_function_stack())]
    modes = [other for other in reversed(modes) if type(other) is not Imitation]
    if imitation is not None:
        modes.insert(sum(type(other).__name__ == "DeviceContext" for other in modes[:1]), imitation)
    for other in modes:
        torch.overrides._push_mode(other)
    mode.set(imitation)


_getter_for = functools.cache(getter_for)


def _get_default_dtype(module: Any) -> Any:
    if (dtype := imitated()) is None or sys._getframe(1).f_globals.get("__name__") in _TABLE_MAKERS:
        return vars(module)["get_default_dtype"]
    return _getter_for(dtype, seen)


@functools.cache
def _torch_class(base: Any) -> type:
    def assign(module: Any, value: Any) -> None:
        vars(module)["get_default_dtype"] = value

    return module_class(base, {"get_default_dtype": property(_get_default_dtype, assign)})


def _init(tensor: Any, *args: Any, **kwargs: Any) -> None:
    """No mode sees `torch.Tensor(2, 3)` or `torch.Tensor([1.0])`."""
    if type(tensor) is torch.Tensor and (dtype := imitated()) is not None:
        first = args[0] if args else 0
        if isinstance(first, int | torch.Size):
            tensor.data = tensor.to(dtype)
        elif not torch.is_tensor(first) and not torch.is_storage(first):
            tensor.data = torch.tensor(first, dtype=dtype, device=tensor.device)


def _prepare() -> shared_changes.Change:
    return shared_changes.together(
        shared_changes.assignment(torch, "__class__", _torch_class(torch.__class__)),
        shared_changes.assignment(torch.Tensor, "__init__", _init),
    )
