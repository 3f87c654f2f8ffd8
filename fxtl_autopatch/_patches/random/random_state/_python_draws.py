"""Python's generator, which a compile also saves and puts back.

Beside other threads it is not put back. Instead, the user's code that a compile runs draws from a
copy. Dynamo knows `random`'s functions by identity, so they are redirected only for those
stretches.
"""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial, wraps
from typing import Any

from fxtl_autopatch._state import shared_changes
from fxtl_autopatch._state.company import others_may_compute
from fxtl_autopatch._state.namespaces import properties_of
from fxtl_autopatch._state.slots import Slot

# Every other function of the module draws through one of the first two, on `random._inst`.
_PRIMITIVES = ("random", "getrandbits")
_NAMES = (*_PRIMITIVES, "seed", "getstate", "setstate")
_BOUND = (type(random.random), type(random.seed))

RANDOM = properties_of(random)
copy_in_use = Slot(None)  # while this thread compiles beside others


def with_a_copy() -> AbstractContextManager[None]:
    if copy_in_use.get() is not None or not others_may_compute():
        return nullcontext()
    copy = random.Random(0)
    copy.setstate(random._inst.getstate())
    return copy_in_use.set_to(copy)


def _redirected(name: str) -> Callable[..., Any]:
    method = getattr(random.Random, name)

    @wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        return method(copy_in_use.get() or random._inst, *args, **kwargs)

    return call


_FUNCTIONS = {name: _redirected(name) for name in _NAMES}


@contextmanager
def _redirecting(code: object) -> Iterator[None]:
    with ExitStack() as stack:
        owners: list[tuple[Any, str, str]] = [(random._inst, name, name) for name in _PRIMITIVES]
        # `from random import random` has copied a method that is bound to the generator.
        home = sys.modules.get(str(getattr(code, "__module__", "")))
        for name, value in list(getattr(home, "__dict__", {}).items()):
            if type(value) in _BOUND and value.__self__ is random._inst and home is not random:
                owners += [(home, name, value.__name__)] * (value.__name__ in _NAMES)
        for owner, name, method in owners:
            change = partial(shared_changes.assignment, owner, name, _FUNCTIONS[method])
            stack.enter_context(shared_changes.holding((__name__, id(owner), name), change))
        for name, function in _FUNCTIONS.items():
            if getattr(before := getattr(RANDOM, name), "__self__", None) is random._inst:
                stack.callback(setattr, RANDOM, name, before)
                setattr(RANDOM, name, function)
        yield


def running_user_code(code: object = None) -> AbstractContextManager[None]:
    is_torchs = str(getattr(code, "__module__", "")).startswith(("torch.", "_operator"))
    if copy_in_use.get() is None or is_torchs or type(code).__name__.startswith("builtin"):
        return nullcontext()
    return _redirecting(code)


def running_backend(backend: Any) -> AbstractContextManager[None]:
    """Torch's own backends run the user's code too, as they trace the graph."""
    for link in ("_torchdynamo_orig_backend", "_torchdynamo_orig_callable", "compiler_fn") * 2:
        backend = getattr(backend, link, backend)
    return nullcontext() if copy_in_use.get() is None else _redirecting(backend)


def skip_next_rewind() -> None:
    """Newer versions restore the generator from C++, by a call of `random.setstate` that follows
    Dynamo's frame callback. Beside other threads that one call does nothing."""

    def setstate(state: Any) -> None:
        RANDOM.setstate = stock

    if others_may_compute():
        stock, RANDOM.setstate = RANDOM.setstate, setstate
