"""Dynamo's compile lock, for the little work that cannot be done per thread."""

import os
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from .autograd_threads import caller_is_compiling

LOCKED = """
with _fxtl_compile_lock():
    BODY
"""


def _lock() -> Any:
    return getattr(sys.modules.get("torch._dynamo.convert_frame"), "compile_lock", None)


def compile_lock() -> AbstractContextManager[object]:
    # A backend that runs backward holds the lock while it waits for the engine's thread.
    return nullcontext() if caller_is_compiling() else _lock() or nullcontext()


def _free_in_child() -> None:
    """We take the lock where PyTorch does not, and its holder does not survive a fork."""
    lock = _lock()
    if hasattr(lock, "_at_fork_reinit") and not lock._is_owned():
        lock._at_fork_reinit()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_in_child)
