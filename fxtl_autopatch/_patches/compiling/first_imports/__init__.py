"""Threads that first import torch's compiler together can break it for good. Torch imports it at
first use, and its modules import one another.

Python locks each module on its own. Two threads that enter the cycle at different points each end
up with the other's half-run modules, and the failed import can leave torch.compile broken for good.
Now Dynamo's and Inductor's modules share one import lock until Dynamo has loaded. It is one of
importlib's own, so Python's deadlock detection sees it.
"""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state import shared_changes

PATCH = Patch("threads' first imports of the compiler breaking it", needs=())

_COMPILER = ("torch._dynamo.", "torch._inductor.")
_importlib: Any = sys.modules["_frozen_importlib"]
_take_back: list[Callable[[], object]] = []


def _sharing(stock: Callable[[str], Any]) -> Callable[[str], Any]:
    locks = _importlib._module_locks

    @functools.wraps(stock)
    def get_module_lock(name: str) -> Any:
        # A module keeps a lock of its own that some thread has already.
        if f"{name}.".startswith(_COMPILER) and locks.get(name, type(None))() is None:
            shared = stock("torch._dynamo")
            # Filed under this name too, it is found after importlib has been put back.
            locks[name] = weakref.ref(shared)
            return shared
        return stock(name)

    return get_module_lock


@PATCH.step("torch._utils")
def begin(target: Target) -> None:
    wrapper = _sharing(_importlib._get_module_lock)
    make, take_back = shared_changes.assignment(_importlib, "_get_module_lock", wrapper)
    target.change(make, take_back)
    _take_back.append(take_back)
    target.declare("importlib._bootstrap._get_module_lock", "is wrapped until Dynamo has loaded")


@PATCH.step("torch._dynamo")
def end(target: Target) -> None:
    for take_back in reversed(_take_back):
        target.change(take_back, lambda: None)
