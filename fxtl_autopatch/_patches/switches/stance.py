"""`with torch.compiler.set_stance(...)`.

Shared, one thread's "force_eager" or `skip_guard_eval_unsafe` makes the others run eagerly or
return stale results. As a `with` block or a decorator the stance is now a block. As a plain call it
stays process-wide.

The constructor sets the stance at once, before anyone knows whether `with` will follow. So every
call starts as a plain one, and is withdrawn if it turns out to be a block.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from ..._rewrite.target import Target
from ..._state import holds
from ..._state.blocks import Entry, Switch, leaving
from ..._state.threads import get_ident
from ..._torch.callers import called_by_user
from .user_blocks import declare_wrappers

Method = Callable[..., Any]

_switch = Switch()
# Not on the managers, which can be pickled along with a function that they decorate.
_calls: "weakref.WeakKeyDictionary[Any, _PlainCall]" = weakref.WeakKeyDictionary()


class _PlainCall:
    latest_thread = 0

    def __init__(self, manager: Any) -> None:
        self.cell, self.stance = _switch.cell(), manager.stance
        with holds.lock:
            _calls[manager], _PlainCall.latest_thread = self, get_ident()
            self.before, self.cell.shared = self.cell.shared, self.stance

    def withdraw(self) -> None:
        """If another thread has set a stance since, that one stays."""
        with holds.lock:
            if self.cell.shared is self.stance or self.latest_thread == get_ident():
                self.cell.shared = self.before
            for later in list(_calls.values()):
                if later.cell is self.cell and later.before is self.stance:
                    later.before = self.before


def _constructing(stock: Method) -> Method:
    @functools.wraps(stock)
    def init(manager: Any, *args: Any, **kwargs: Any) -> None:
        with _switch.open():
            stock(manager, *args, **kwargs)
        _PlainCall(manager)

    return init


def _entering(stock: Method) -> Method:
    @functools.wraps(stock)
    def enter(manager: Any) -> Any:
        if manager in _calls:
            _calls[manager].withdraw()
        with Entry(manager, [_switch], by_user=called_by_user("torch.utils._contextlib")):
            return stock(manager)

    return enter


def _leaving(stock: Method) -> Method:
    @functools.wraps(stock)
    def leave(manager: Any, *error: object) -> Any:
        with leaving(manager):
            return stock(manager, *error)

    return leave


def _decorating(stock: Method) -> Method:
    @functools.wraps(stock)
    def decorate(manager: Any, *args: Any, **kwargs: Any) -> Any:
        if manager in _calls:
            _calls[manager].withdraw()
        return _unseen(stock)(manager, *args, **kwargs)

    return decorate


def _unseen(stock: Method) -> Method:
    @functools.wraps(stock)
    def method(*args: Any, **kwargs: Any) -> Any:
        with _switch.open():
            return stock(*args, **kwargs)

    return method


def apply(target: Target) -> None:
    target.only_with("DynamoStance", since=(2, 6))
    readers = ("_callback_from_stance", "_is_skip_guard_eval_unsafe_stance")
    target.isolate({"_stance": _switch}, quick_in=readers)


def blocks(target: Target) -> None:
    target.only_with("set_stance", since=(2, 6))
    declare_wrappers(target)
    target.replace("set_stance.__init__", _constructing)
    target.replace("set_stance.__enter__", _entering)
    target.replace("set_stance.__exit__", _leaving)
    target.replace("set_stance.__call__", _decorating)
    target.replace("set_stance.clone", _unseen)  # each call of a decorated function makes one
