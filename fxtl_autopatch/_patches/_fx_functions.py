"""Shares between traces the wrappers that FX puts around `math` and fx.wrap functions.

A wrapper passes straight through unless it is given a Proxy, so any thread can use it. What goes
wrong is the bookkeeping, and that a changed name fails other threads' guards. The second is
avoided for `math`, whose dict can be split. A module's own globals change for everyone.
"""

import builtins
import sys
from collections.abc import Callable
from functools import partial
from types import CodeType, FunctionType
from typing import Any

from .. import _holds
from .._functions import nested_code
from .._split_namespace import AVAILABLE, MATH
from .._threads import current, only_thread
from ._fx_modules import owner_of


class Wrappers:
    """Recognises the wrappers that FX makes."""

    def __init__(self, wrap_function: Any, wrap_method: Any) -> None:
        self.wrap_function = wrap_function
        makers = (wrap_function.__code__, wrap_method.__code__)
        self._codes: set[CodeType] = {code for m in makers for code in nested_code(m)[1:]}
        self._ids = set(map(id, self._codes))

    def made(self, value: object) -> bool:
        return type(value) is FunctionType and id(value.__code__) in self._ids

    def original(self, value: Any) -> Any:
        while self.made(value):
            value = value.__wrapped__
        return value

    def originals(self, items: Any) -> Callable[[], list[tuple[str, Any]]]:
        """Turns `namespace.items` into a snapshot of it, as it would be with no trace running."""
        namespace = items.__self__
        if namespace is MATH.namespace and _holds.is_held(MATH):
            pairs = [(name, namespace[name]) for name in MATH.keys]
        else:
            pairs = list(namespace.copy().items())
        return lambda: [(k, self.original(v) if type(v) is FunctionType else v) for k, v in pairs]


class FunctionPatch:
    """Stands in the patcher's list for one wrapped name, in a dict or on a class."""

    __slots__ = ("_key", "_unbind", "fn_name", "frame_dict", "new_fn", "orig_fn")

    def __init__(self, owner: Any, name: str, new_fn: Any, wrappers: Wrappers) -> None:
        self.frame_dict, self.fn_name = owner, name
        self.orig_fn = wrappers.original(new_fn)
        if new_fn.__wrapped__ is not self.orig_fn and not isinstance(owner, type):
            new_fn = wrappers.wrap_function(self.orig_fn)  # it was made around another's wrapper
        self.new_fn = new_fn
        self._key = (id(owner), name)
        self._unbind: Callable[[], object] | None = None

    def patch(self) -> None:
        if self.frame_dict is MATH.namespace and self._can_split():
            if self._unbind is None:
                guest = partial(_holds_a_proxy, current())
                bind, self._unbind = MATH.binding(self.fn_name, self.new_fn, guest)
                bind()
        else:
            _holds.hold(self._key, self, self._prepare)

    def revert(self) -> None:
        unbind, self._unbind = self._unbind, None
        if unbind is None:
            _holds.release(self._key, self)
        else:
            unbind()

    def _can_split(self) -> bool:
        if not AVAILABLE or self.fn_name not in MATH.keys or _holds.is_held(self._key):
            return False
        return _holds.is_held(MATH) or not only_thread()

    def _prepare(self) -> _holds.Change:
        owner, name = self.frame_dict, self.fn_name
        if isinstance(owner, type):
            put = partial(setattr, owner, name)
            return partial(put, self.new_fn), partial(put, getattr(owner, name))
        put = partial(owner.__setitem__, name)
        if name not in owner and hasattr(builtins, name):
            return partial(put, self.new_fn), partial(owner.pop, name, None)
        # Dynamo, in another thread, would refuse to trace the wrapper and break the graph.
        if type(self.orig_fn) is FunctionType:
            self.new_fn._torchdynamo_inline = self.orig_fn
        return partial(put, self.new_fn), partial(put, owner[name])


def _holds_a_proxy(tracing_thread: object) -> bool:
    """Whether the code that is looking up `math.something` is a helper of that thread's trace."""
    frame = sys._getframe(2).f_back  # past _Key.visible and _Key.__eq__
    if frame is None or frame.f_locals is frame.f_globals:
        return False
    return any(owner_of(value, 1) is tracing_thread for value in list(frame.f_locals.values()))
