"""run_decompositions rewrites the Python kernel tables of operators, to keep some of them whole.

Every compile, make_fx or export in another thread is lowered with those tables, and overlapping
calls restore each other's changes. Now the calling thread works on its own copies.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch

from ..._rewrite.target import Target
from ..._state import holds
from ..._state.slots import Slot

_TABLES = ("py_kernels", "_dispatch_cache")

_own = Slot(None)  # id(operator) -> the calling thread's copies of its tables
_unregister: list[Callable[[], None]] = []


def _table(name: str) -> property:
    def holder(operator: Any) -> Any:
        own = _own.get()
        return (own and own.get(id(operator))) or vars(operator)

    def get(operator: Any) -> Any:
        return holder(operator)[name]

    return property(get, lambda operator, value: holder(operator).__setitem__(name, value))


def _prepare() -> holds.Change:
    kind = torch._ops.OpOverload

    def make() -> None:
        for name in _TABLES:
            setattr(kind, name, _table(name))

    def take_back() -> None:
        for name in _TABLES:
            delattr(kind, name)
        while _unregister:
            _unregister.pop()()

    return make, take_back


def _on_own_tables(stock: Any, operators: Any, *args: Any, **kwargs: Any) -> Iterator[None]:
    outer = _own.get()
    copies = {
        id(operator): {"py_kernels": operator.py_kernels.copy(), "_dispatch_cache": {}}
        for operator in operators
    }
    with holds.holding(__name__, _prepare), ExitStack() as stack:
        stack.callback(_own.set, outer)
        _own.set((outer or {}) | copies)
        with holds.lock:  # the fake-tensor rules are shared, and must be added only once
            stack.enter_context(stock(operators, *args, **kwargs))
        yield


def _deferred(unregister: Callable[[Any], None]) -> Callable[[Any], None]:
    """Another call may be relying on a rule that it found already there."""
    return lambda operator: _unregister.append(functools.partial(unregister, operator))


def apply(target: Target) -> None:
    target.only_with("_override_composite_implicit_decomp", since=(2, 6))
    target.replace("_deregister_op_impl", _deferred)
    target.wrap_context("_override_composite_implicit_decomp", _on_own_tables)
    for name in _TABLES:
        target.declare(f"torch._ops.OpOverload.{name}", "is a property during run_decompositions")
    target.count(_own)
