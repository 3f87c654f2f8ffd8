"""Export replaces `max`, `min` and `math.pow` with versions that trace better.

Other threads get different results from them, their warm functions recompile, and overlapping
exports leave the replacements in for good.
"""

import builtins
import functools
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import FunctionType, ModuleType
from typing import Any

from .._errors import Unfamiliar
from .._override import override, own_view
from .._target import Target


class _Recorder:
    """Takes a module's place in PyTorch's code, and keeps its assignments to itself."""

    def __init__(self, module: ModuleType) -> None:
        self.__module = module

    def __getattr__(self, name: str) -> Any:
        return own_view(vars(self.__module), name)


def apply(target: Target) -> None:
    target.only_with("builtins.max")
    generator = target.get("_override_builtin_ops.__wrapped__")
    if not {"builtins", "math"} <= set(generator.__code__.co_names):
        raise Unfamiliar("_override_builtin_ops has changed shape")

    @functools.wraps(generator)
    def for_this_thread() -> Iterator[None]:
        recorders = {module: _Recorder(module) for module in (builtins, math)}
        namespace = generator.__globals__ | {m.__name__: r for m, r in recorders.items()}
        stock: Callable[[], AbstractContextManager[None]]
        stock = contextmanager(FunctionType(generator.__code__, namespace))
        with stock(), ExitStack() as stack:
            for module, recorder in recorders.items():
                for name, function in vars(recorder).items():
                    if not name.startswith("_"):
                        stack.enter_context(override(vars(module), name, function))
            yield

    target.reroute_context("_override_builtin_ops", for_this_thread)
