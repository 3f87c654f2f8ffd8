"""Lets threads see different `__dict__`s on one nn.Module. `module_views.py` says what for.

The module really has one of those dicts at a time. For a thread that should see another, a hook on
the module's class serves reads, and `Module.__setattr__` sends writes here.
"""

import functools
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any

from .._state import shared_changes
from .._state.blocks import Switch
from .._state.slots import RaceCount
from .compile_lock import DYNAMO

Members = dict[str, Any]
MISSING: Any = object()
_plain_read = object.__getattribute__

own_dicts = Switch({})  # by the id of a module, the dict that this thread has to itself
# By id, each module that has several dicts, and the one that all other threads see.
public: dict[int, tuple[Any, Members]] = {}
kept_apart = RaceCount()  # reads of such a module by one of those other threads


def members_of(module: Any) -> Members:
    """The dict that this thread sees, on a module that has several."""
    return own_dicts.get().get(id(module)) or public[id(module)][1]


def _on_class(module: Any, name: str) -> Any:
    return next((vars(kind)[name] for kind in type(module).__mro__ if name in vars(kind)), MISSING)


def is_managed(module: Any, name: str) -> bool:
    """Whether the class has a property or the like, which comes before the instance's dict."""
    return hasattr(type(module), name) and hasattr(type(_on_class(module, name)), "__set__")


@functools.cache
def _reader(stock: Callable[[Any, str], Any]) -> Any:
    def read(module: Any, name: str) -> Any:
        key, own, real = id(module), own_dicts.get(), _plain_read(module, "__dict__")
        members = real if key not in public else own[key] if key in own else public[key][1]
        kept_apart.races_prevented += key in public and key not in own
        if name == "__dict__":
            return members
        # Python switches threads only at calls, so none comes between this test and the read.
        if name in members:
            value = members[name]
            return stock(module, name) if is_managed(module, name) else value
        if name not in real or is_managed(module, name):
            return stock(module, name)
        if (found := _on_class(module, name)) is MISSING:  # only another thread's dict has it
            raise AttributeError(name)
        return found.__get__(module, type(module)) if hasattr(found, "__get__") else found

    def read_through(module: Any, name: str) -> Any:
        is_real = id(module) not in public or members_of(module) is _plain_read(module, "__dict__")
        return stock(module, name) if is_real else read(module, name)

    vars(read)["stock"] = vars(read_through)["stock"] = stock
    if type(stock) is FunctionType:  # the class has a hook of its own
        return read_through
    # Dynamo would trace a plain function here, and break the graph. It has no need to, since the
    # module really has the dict of a thread that compiles. A cache of no size only hides the type.
    return functools.lru_cache(0)(read)


read_past_own_hook = _reader(
    _plain_read
)  # as `object.__getattribute__` does, in this thread's dict


def without_hook(getattribute: Any) -> Any:
    """A class's `__getattribute__` as it is on stock."""
    return getattr(getattribute, "stock", getattribute)


def hook_on(kind: type) -> shared_changes.Change:
    reader = _reader(without_hook(kind.__getattribute__))  # a base class may have it already
    return shared_changes.assignment(kind, "__getattribute__", reader)


def publishing(module: Any) -> shared_changes.Change:
    def end() -> None:
        if id(module) in public:  # or an interrupt came before it was put there
            object.__setattr__(module, "__dict__", public[id(module)][1])
            del public[id(module)]

    return lambda: public.update({id(module): (module, vars(module))}), end


def write(module: Any, name: str, value: Any = MISSING) -> bool:
    """Assign or delete in this thread's dict. Returns False if that is Python's own job."""
    with shared_changes.lock:
        if id(module) not in public or is_managed(module, name):
            return False
        if value is not MISSING:
            members_of(module)[name] = value
        elif members_of(module).pop(name, MISSING) is MISSING:
            raise AttributeError(f"{type(module).__name__!r} object has no attribute {name!r}")
        return True


def make_real(identities: Iterable[int]) -> None:
    """Give these modules this thread's dicts, for Dynamo reads past any hook as it traces.
    While another thread compiles, they must keep that thread's."""
    with shared_changes.lock:
        for key in () if DYNAMO.is_held_elsewhere() else public.keys() & identities:
            object.__setattr__(module := public[key][0], "__dict__", members_of(module))


def before_a_compile() -> None:
    if public:
        make_real(public)
