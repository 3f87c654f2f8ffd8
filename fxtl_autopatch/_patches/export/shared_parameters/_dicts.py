"""Lets threads see different `__dict__`s on one nn.Module. `_views.py` says what for.

Such a module is *split*, and each of its dicts is a *side*. Python gives the module one of those
dicts at a time, the *installed* one. For a thread that is on another side, a `__getattribute__`
hook on the module's class serves reads, and `Module.__setattr__` sends writes to `write`.
"""

import functools
import operator
import weakref
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any

from fxtl_autopatch._compiler.compile_lock import DYNAMO
from fxtl_autopatch._state import shared_changes
from fxtl_autopatch._state.blocks import Switch
from fxtl_autopatch._state.threads import Values, local

Members = dict[str, Any]
Reader = Callable[[Any, str], Any]
MISSING: Any = object()
_plain_read = object.__getattribute__


class Side:
    """The dict that some threads see on a module."""

    was_used = False  # whether a thread on this side has read or written the module
    is_lent = False  # whether a view has taken this side's dict, and left a copy in its place

    def __init__(self, module: Any, members: Members) -> None:
        self.module, self.members = module, members
        self.views: set[object] = set()  # for a common side, those that keep the module split


# The dicts below have the id of a module as their key.
common: dict[int, Side] = {}  # of each split module, the side of the threads that have no view
installed_for: dict[int, Values] = {}  # a thread whose side is known to be the installed one
open_views = Switch(())  # this thread's, innermost first. Each has a dict of `sides`.


def side_of(key: int, views: Iterable[Any]) -> Any:
    """The side of a thread that has these views, or None if the module is not split."""
    for view in views:
        if key in view.sides:
            return view.sides[key]
    return common[key] if key in common else None  # noqa: SIM401 (`get` lets other threads run)


def _on_class(module: Any, name: str) -> Any:
    return next((vars(kind)[name] for kind in type(module).__mro__ if name in vars(kind)), MISSING)


def is_managed(module: Any, name: str) -> bool:
    """Whether the class has a property or the like, which comes before the instance's dict."""
    return hasattr(type(module), name) and hasattr(type(_on_class(module, name)), "__set__")


def read(module: Any, name: str, stock: Reader = _plain_read) -> Any:
    """What the `__getattribute__` called `stock` gives on this thread's side."""
    installed = _plain_read(module, "__dict__")
    if (side := side_of(id(module), open_views.get())) is None:
        return stock(module, name)
    side.was_used, members = True, side.members
    if members is installed and stock is not _plain_read:
        return stock(module, name)
    if name == "__dict__":
        return members
    # Python switches threads only at calls, so none comes between this test and the read.
    if name in members:
        value = members[name]
        return stock(module, name) if is_managed(module, name) else value
    if name not in installed or is_managed(module, name):
        return stock(module, name)
    if (found := _on_class(module, name)) is MISSING:  # only another side has it
        raise AttributeError(name)
    return found.__get__(module, type(module)) if hasattr(found, "__get__") else found


def write(module: Any, name: str, value: Any) -> bool:
    """Assign on this thread's side, or delete if the value is MISSING. Returns False if that is
    Python's own job."""
    with shared_changes.lock:
        if (side := side_of(id(module), open_views.get())) is None or is_managed(module, name):
            return False
        side.was_used = True
        if value is not MISSING:
            side.members[name] = value
        elif side.members.pop(name, MISSING) is MISSING:
            raise AttributeError(f"{type(module).__name__!r} object has no attribute {name!r}")
        return True


@functools.lru_cache(1024)
def _hook(kind: "weakref.ref[type]", stock: Reader) -> Any:
    def __getattribute__(module: Any, name: str) -> Any:
        # This runs some twenty times for each layer in a `functional_call`. No call may come
        # between the test and the read, or another thread could install its dict there.
        key = id(module)
        if (key in installed_for and installed_for[key] is local.values) or key not in common:
            return stock(module, name)
        return read(module, name, stock)

    # Dynamo would trace a plain function, and break the graph. It has no need to, since a thread
    # that compiles has its dicts installed. A cache of no size only hides the function's type.
    hook: Any = functools.lru_cache(0)(__getattribute__)
    # cloudpickle stores the whole of a class that a script defines, with this hook. The pickle is
    # to need nothing of this package's, so it asks for whatever the class has where it is loaded.
    hook.__reduce_ex__ = lambda _: (getattr, (kind(), "__getattribute__"))
    outer = hook
    if type(stock) is FunctionType:  # the user's own hook, which Dynamo and a pickle must not miss
        hook.__reduce_ex__ = lambda _: (operator.getitem, ([stock], 0))
        outer = lambda module, name: hook(module, name)  # noqa: E731
    outer.stock = stock
    return outer


def without_hook(getattribute: Any) -> Any:
    """A class's `__getattribute__` as it is on stock."""
    return getattr(getattribute, "stock", getattribute)


def hook_on(kind: type) -> shared_changes.Change:
    stock = without_hook(kind.__getattribute__)  # a base class may have the hook already
    return shared_changes.assignment(kind, "__getattribute__", _hook(weakref.ref(kind), stock))


def install(keys: Iterable[int]) -> bool:
    """Install this thread's dicts on these split modules, for Dynamo reads past any hook as it
    traces. While another thread compiles, they must keep that thread's. Then it returns False."""
    with shared_changes.lock:
        views, may_install = open_views.get(), not DYNAMO.is_held_elsewhere()
        for key in list(keys):
            installed_for.pop(key, None)
            if may_install:
                side = side_of(key, views)
                object.__setattr__(side.module, "__dict__", side.members)
        return may_install


def before_a_compile() -> None:
    if common:
        install(common)
