"""Shares between traces the wrappers that FX puts around `math` and fx.wrap functions.

A wrapper passes straight through unless it is given a Proxy, so any thread can use it. What goes
wrong is the bookkeeping, and that a changed name fails other threads' guards. The second is
avoided for `math`, where only the tracing thread sees the wrapper. A module's own globals change
for everyone.
"""

import builtins
import math
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

from fxtl_autopatch._rewrite.functions import nested_code
from fxtl_autopatch._state import shared_changes
from fxtl_autopatch._state.namespaces import MATH


class Wrappers:
    """Recognises the wrappers that FX makes."""

    def __init__(self, wrap_function: Any, wrap_method: Any) -> None:
        self.wrap_function = wrap_function
        makers = (wrap_function.__code__, wrap_method.__code__)
        self._codes = {id(code): code for maker in makers for code in nested_code(maker)[1:]}

    def made(self, value: object) -> bool:
        return type(value) is FunctionType and id(value.__code__) in self._codes

    def original(self, value: Any) -> Any:
        while self.made(value):
            value = value.__wrapped__
        return value

    def originals(self, items: Any) -> Callable[[], list[tuple[str, Any]]]:
        """Turns `namespace.items` into a snapshot of it, as it would be with no trace running."""
        pairs = list(items.__self__.copy().items())
        return lambda: [(k, self.original(v) if type(v) is FunctionType else v) for k, v in pairs]


class FunctionPatch:
    """Stands in the patcher's list for one wrapped name, in a dict or on a class."""

    __slots__ = ("_outer", "fn_name", "frame_dict", "new_fn", "orig_fn")

    def __init__(self, owner: Any, name: str, new_fn: Any, wrappers: Wrappers) -> None:
        self.frame_dict, self.fn_name = owner, name
        self.orig_fn = wrappers.original(new_fn)
        if new_fn.__wrapped__ is not self.orig_fn and not isinstance(owner, type):
            new_fn = wrappers.wrap_function(self.orig_fn)  # it was made around another's wrapper
        self.new_fn = new_fn
        self._outer = getattr(MATH, name) if owner is vars(math) else None

    def patch(self) -> None:
        if self._outer is None:
            shared_changes.hold((id(self.frame_dict), self.fn_name), self, self._prepare)
        else:
            setattr(MATH, self.fn_name, self.new_fn)

    def revert(self) -> None:
        if self._outer is None:
            shared_changes.release((id(self.frame_dict), self.fn_name), self)
        else:
            setattr(MATH, self.fn_name, self._outer)

    def _prepare(self) -> shared_changes.Change:
        owner, name = self.frame_dict, self.fn_name
        if isinstance(owner, type):
            return shared_changes.assignment(owner, name, self.new_fn)
        put = partial(owner.__setitem__, name)
        if name not in owner and hasattr(builtins, name):
            return partial(put, self.new_fn), partial(owner.pop, name, None)
        # Dynamo, in another thread, would refuse to trace the wrapper and break the graph.
        if type(self.orig_fn) is FunctionType:
            self.new_fn._torchdynamo_inline = self.orig_fn
        return partial(put, self.new_fn), partial(put, owner[name])
