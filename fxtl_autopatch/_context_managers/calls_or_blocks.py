"""A class such as `set_stance` sets its switch in its constructor, so every thread sees the new
value before any `with` statement has begun. Nothing has been recorded by then that says whether one
will, so this looks at the caller's next instruction.

As a plain call it stays process-wide. In a `with` statement, or as a decorator, it is a block.
Where the caller's next instruction does not tell which it is, it starts as a plain call, and is
withdrawn if it turns out to be a block.
"""

import dis
import functools
import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

from .._rewrite.target import Target
from .._state import shared_changes
from .._state.blocks import Entry, Switch, leaving
from .._state.callers import called_by_user
from .._state.threads import get_ident

Method = Callable[..., Any]
_WITH = {dis.opmap.get(name) for name in ("SETUP_WITH", "BEFORE_WITH", "LOAD_SPECIAL")}
_FILLER = {dis.opmap.get(name) for name in ("CACHE", "COPY")}
# Not on the managers, which can be pickled along with a function that they decorate.
_calls: "weakref.WeakKeyDictionary[Any, _Call]" = weakref.WeakKeyDictionary()


def _is_in_with_statement(caller: FrameType) -> bool:
    following = caller.f_code.co_code[caller.f_lasti + 2 :: 2]
    return next((code for code in following if code not in _FILLER), 0) in _WITH


class _Call:
    latest_thread = 0

    def __init__(self, switch: Switch, value: Any) -> None:
        self.holder, self.value = switch.in_force(), value
        self.is_public, self.before = False, None

    def publish(self) -> None:
        with shared_changes.lock:
            self.is_public, _Call.latest_thread = True, get_ident()
            self.before, self.holder.shared = self.holder.shared, self.value

    def withdraw(self) -> None:
        """If another thread has set a value since, that one stays."""
        with shared_changes.lock:
            if not self.is_public:
                return
            if self.holder.shared is self.value or self.latest_thread == get_ident():
                self.holder.shared = self.before
            for later in list(_calls.values()):
                if later.holder is self.holder and later.before is self.value:
                    later.before = self.before


def make_call_or_block(target: Target, manager: str, get_switch: Callable[[], Switch]) -> None:
    def init(stock: Method, self: Any, /, *args: Any, **kwargs: Any) -> None:
        with get_switch().open() as block:
            stock(self, *args, **kwargs)
        call = _calls[self] = _Call(block.switch, block.shared)
        if not _is_in_with_statement(sys._getframe(2)):
            call.publish()

    def enter(stock: Method, self: Any) -> Any:
        if call := _calls.get(self):
            call.withdraw()
        by_user = called_by_user("torch.utils._contextlib")
        with Entry(self, [get_switch()], by_user=by_user) as entry:
            entry.blocks[0].shared = call.value if call else entry.blocks[0].shared
            return stock(self)

    def leave(stock: Method, self: Any, *error: object) -> Any:
        with leaving(self):
            return stock(self, *error)

    def unseen(stock: Method, /, *args: Any, **kwargs: Any) -> Any:
        with get_switch().open():
            return stock(*args, **kwargs)

    def decorate(stock: Method, self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if call := _calls.get(self):
            call.withdraw()
        return unseen(stock, self, *args, **kwargs)

    methods: dict[str, Method] = {"__init__": init, "__enter__": enter, "__exit__": leave}
    if target.source.mentions("def clone"):  # each call of a decorated function makes a clone
        methods |= {"__call__": decorate, "clone": unseen}
    for name, method in methods.items():
        target.replace(f"{manager}.{name}", functools.partial(_around, method))


def _around(method: Method, stock: Method) -> Method:
    @functools.wraps(stock)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return method(stock, *args, **kwargs)

    return replacement
