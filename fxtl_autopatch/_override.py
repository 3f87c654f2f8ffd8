"""Replaces a function in a shared namespace for the calling thread alone."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from . import _holds
from ._split_namespace import AVAILABLE, BUILTINS, MATH
from ._threads import current, only_thread

# Python 3.10 caches the look-up of a builtin in the code that made it, for all threads.
_SPLIT = [MATH, BUILTINS] if sys.version_info >= (3, 11) else [MATH]


@contextmanager
def override(namespace: dict[str, Any], name: str, function: Callable[..., Any]) -> Iterator[None]:
    """Other threads keep the original where the namespace can be split, and reach it otherwise."""
    key = (id(namespace), name, override)
    if AVAILABLE and not only_thread() and not _holds.is_held(key):
        for split in _SPLIT:
            if split.namespace is namespace and name in split.keys:
                bind, unbind = split.binding(name, function)
                try:
                    bind()
                    yield
                finally:
                    unbind()
                return

    def prepare() -> _holds.Change:
        original = namespace[name]

        def dispatch(*args: Any, **kwargs: Any) -> Any:
            return current().get(key, original)(*args, **kwargs)

        vars(dispatch)["_fxtl_original"] = original
        return partial(namespace.__setitem__, name, dispatch), partial(
            namespace.__setitem__, name, original
        )

    values = current()
    outer = values.get(key)
    try:
        values[key] = function
        with _holds.holding(key, prepare):
            yield
    finally:
        if outer is None:
            values.pop(key, None)
        else:
            values[key] = outer


def own_view(namespace: dict[str, Any], name: str) -> Any:
    """What `name` means to the calling thread, never the dispatcher."""
    value = namespace[name]
    key = (id(namespace), name, override)
    return current().get(key) or getattr(value, "_fxtl_original", value)
