"""Torch imports its compiler at first use, and the compiler's packages import one another.

Python locks each module on its own. Two threads that enter the cycle at different points each end
up with the other's half-run modules, and the failed import can leave torch.compile broken for good.
Now all of torch's modules share the import lock of `torch`. A module that is already imported
takes no lock, as before.
"""

import _thread
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from .._target import Target

_PACKAGES = ("torch.", "functorch.")


def _one_lock(stock: Callable[[str], Any]) -> Callable[[str], Any]:
    # It stays one of importlib's locks, so Python's deadlock detection still sees it.
    @functools.wraps(stock)
    def get_module_lock(name: str) -> Any:
        if name == "functorch" or name.startswith(_PACKAGES):
            return stock("torch")
        return stock(name)

    return get_module_lock


def apply(target: Target) -> None:
    importlib = target.other(sys.modules["_frozen_importlib"])
    locks = importlib.get("_module_locks")
    importlib.replace("_get_module_lock", _one_lock)

    def free_in_child() -> None:
        lock = locks.get("torch", lambda: None)()
        if lock is not None and lock.owner != _thread.get_ident():
            del locks["torch"]

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=free_in_child)
