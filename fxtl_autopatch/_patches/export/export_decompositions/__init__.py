"""`run_decompositions` changes how other threads' graphs are lowered. It rewrites the Python kernel
tables of operators, to keep some of them whole.

Every compile, make_fx or export in another thread is lowered with those tables, and overlapping
calls restore each other's changes. Now the calling thread works on its own copies of those tables.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch

from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state import shared_changes
from fxtl_autopatch._state.slots import Slot

PATCH = Patch("run_decompositions changing other threads' graphs")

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


def _prepare() -> shared_changes.Change:
    kind = torch._ops.OpOverload
    properties = [shared_changes.assignment(kind, name, _table(name)) for name in _TABLES]
    return shared_changes.together((lambda: None, _unregister_all), *properties)


def _unregister_all() -> None:
    while _unregister:
        _unregister.pop()()


def _on_own_tables(stock: Any, operators: Any, *args: Any, **kwargs: Any) -> Iterator[None]:
    copies = {
        id(operator): {"py_kernels": operator.py_kernels.copy(), "_dispatch_cache": {}}
        for operator in operators
    }
    with shared_changes.holding(__name__, _prepare), ExitStack() as stack:
        stack.enter_context(_own.set_to((_own.get() or {}) | copies))
        with shared_changes.lock:  # the fake-tensor rules are shared, and must be added only once
            stack.enter_context(stock(operators, *args, **kwargs))
        yield


def _deferred(unregister: Callable[[Any], None]) -> Callable[[Any], None]:
    """Another call may be relying on a rule that it found already there."""
    return lambda operator: _unregister.append(functools.partial(unregister, operator))


@PATCH.step("torch.export.exported_program")
def apply(target: Target) -> None:
    target.only_with("_override_composite_implicit_decomp", since=(2, 6))
    target.replace("_deregister_op_impl", _deferred)
    target.wrap_context("_override_composite_implicit_decomp", _on_own_tables)
    for name in _TABLES:
        target.declare(f"torch._ops.OpOverload.{name}", "is a property during run_decompositions")
