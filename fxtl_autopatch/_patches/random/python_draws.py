"""While a compile runs the user's code, that code draws from a copy of Python's generator.

Dynamo knows `random`'s functions by identity, so they are redirected only for those stretches.
"""

import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial, wraps
from typing import Any

from ..._state import shared_changes
from ..._state.namespaces import ByProperty
from .generator_scopes import innermost

# Every other function of the module draws through one of the first two, on `random._inst`.
_PRIMITIVES = ("random", "getrandbits")
_NAMES = (*_PRIMITIVES, "seed", "getstate", "setstate")

RANDOM: Any = ByProperty(random)


def _redirected(name: str) -> Callable[..., Any]:
    method = getattr(random.Random, name)

    @wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        scope = innermost.get()
        generator = scope.python_generator() if scope and not scope.alone else random._inst
        return method(generator, *args, **kwargs)

    return call


_FUNCTIONS = {name: _redirected(name) for name in _NAMES}


@contextmanager
def _redirecting() -> Iterator[None]:
    with ExitStack() as stack:
        for name in _PRIMITIVES:
            change = partial(shared_changes.assignment, random._inst, name, _FUNCTIONS[name])
            stack.enter_context(shared_changes.holding((__name__, name), change))
        for name, function in _FUNCTIONS.items():
            if getattr(before := getattr(RANDOM, name), "__self__", None) is random._inst:
                stack.callback(setattr, RANDOM, name, before)
                setattr(RANDOM, name, function)
        yield


def running_user_code(code: object = None) -> AbstractContextManager[None]:
    scope = innermost.get()
    is_torchs = str(getattr(code, "__module__", "")).startswith(("torch.", "_operator"))
    if scope is None or scope.alone or is_torchs or type(code).__name__.startswith("builtin"):
        return nullcontext()
    return _redirecting()
