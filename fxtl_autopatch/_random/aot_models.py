"""Threads that share an AOTInductor model would deadlock the process once draws are routed.

On stock a call of such a model keeps the GIL to its end, and so its callers take turns. A kernel of
`kernels.py` is Python, and lets another thread run in the middle of that call. If that one calls
the model too, it waits for it with the GIL in hand. So the callers take turns at a lock instead.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .._state.locks import lock_of
from . import kernels


def _in_turn(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def call(model: object, /, *args: Any, **kwargs: Any) -> Any:
        if not kernels.is_routing:
            return stock(model, *args, **kwargs)
        with (lock := lock_of(model)).mutex(), lock.held():
            return stock(model, *args, **kwargs)

    return call


def take_turns() -> None:
    """This cannot wait until routing starts, for callers keep a model's bound methods."""
    for kind in vars(torch._C._aoti).values():
        for name, method in list(vars(kind).items()) if isinstance(kind, type) else ():
            # One of C++'s is bound to its model as it is read. One that is wrapped has no __func__.
            is_of_cpp = hasattr(method, "__func__") and not isinstance(method, staticmethod)
            if is_of_cpp and not name.startswith("_"):
                setattr(kind, name, _in_turn(method.__func__))
