"""Hooks that are registered for all threads, but are meant for one thread's work alone."""

from collections.abc import Callable
from typing import Any

from . import helpers
from .blocks import Switch
from .threads import has_company

Hook = Callable[..., Any]
inside = Switch(())  # the stretches of work that a thread is part of


class OwnWork:
    """A stretch of one thread's work, with that of its helpers. A lone thread needs no marks."""

    def __init__(self, *, with_helpers: bool = True) -> None:
        self._block = inside.open(value=(*inside.get(), self)) if has_company() else None
        if self._block is not None and with_helpers:
            helpers.follow_helpers(helpers.FOR_GOOD)
            self._block.hand_to_helpers()

    def only_here(self, hook: Hook) -> Hook:
        """The hook, made to do nothing in a thread that has no part in this work."""

        def own_hook(*args: Any, **kwargs: Any) -> Any:
            return hook(*args, **kwargs) if self in inside.get() else None

        return hook if self._block is None else own_hook

    def __enter__(self) -> "OwnWork":
        return self

    def __exit__(self, *error: object) -> None:
        if self._block is not None:
            self._block.close()
