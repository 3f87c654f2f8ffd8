"""Lets one thread rebind a name in `builtins` or `math` without other threads seeing it.

A builtin is looked up straight in a dict, from code that we cannot list, so neither a property
nor a recompile reaches it. But a dict asks its keys whether they equal the name. For as long as
some thread needs it, the name has several keys, of which only the asking thread's says yes.
Afterwards the dict is plain again.
"""

import builtins
import math
import sys
from collections.abc import Callable, Iterable
from itertools import chain, starmap
from typing import Any

from . import _holds
from ._threads import current

# Refilling a dict is one step only under the GIL.
AVAILABLE: bool = getattr(sys, "_is_gil_enabled", lambda: True)()


class _Key(str):
    __hash__ = str.__hash__
    shared: "_Key"  # the key that threads without one of their own see
    private: "dict[int, _Key]"  # on the shared key, by owner
    guest: Callable[[], bool] | None = None  # whether the asking thread is to see this key too

    def __eq__(self, other: object) -> bool:
        if type(other) is _Key:
            return self is other
        return str.__eq__(self, other) is True and self.shared.visible() is self

    def visible(self) -> "_Key":
        if not self.private:
            return self
        own = self.private.get(id(current()))
        if own is not None:
            return own
        for key in list(self.private.values()):
            if key.guest is not None and key.guest():
                return key
        return self


class SplitNamespace:
    def __init__(self, namespace: dict[str, Any], names: Iterable[str]) -> None:
        self.namespace = namespace
        self.keys = {name: _Key(name) for name in names}
        for key in self.keys.values():
            key.shared, key.private = key, {}

    def binding(
        self, name: str, value: object, guest: Callable[[], bool] | None = None
    ) -> _holds.Change:
        """What gives the calling thread its own value for `name`, and what ends that.

        The caller has both before anything changes, so an interrupt cannot come between them.
        """
        shared, owner, holder = self.keys[name], id(current()), object()
        outer = shared.private.get(owner)
        key = _Key(name)
        key.shared, key.guest = shared, guest

        def bind() -> None:
            with _holds.lock:
                _holds.hold(self, holder, lambda: (self._split, self._join))
                self.namespace[key] = value
                shared.private[owner] = key

        def unbind() -> None:
            with _holds.lock:
                if shared.private.get(owner) is key:
                    if outer is not None and outer in self.namespace:
                        shared.private[owner] = outer
                    else:
                        del shared.private[owner]
                self.namespace.pop(key, None)
                _holds.release(self, holder)

        return bind, unbind

    def _split(self) -> None:
        self._refill({self.keys.get(k, k): v for k, v in self.namespace.copy().items()})

    def _join(self) -> None:
        items = self.namespace.copy().items()
        self._refill({str(k): v for k, v in items if getattr(k, "shared", k) is k})
        for key in self.keys.values():
            key.private.clear()

    def _refill(self, contents: dict[str, Any]) -> None:
        # Only an emptied dict gets its fast string look-up back. Both calls are made from C, with
        # no bytecode between them, so no other thread can see it empty.
        emptying = starmap(self.namespace.clear, [()])
        list(chain(emptying, starmap(self.namespace.update, [(contents,)])))


BUILTINS = SplitNamespace(vars(builtins), ["max", "min"])
MATH = SplitNamespace(vars(math), [name for name in vars(math) if not name.startswith("_")])
