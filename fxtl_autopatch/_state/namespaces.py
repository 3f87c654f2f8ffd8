"""Libraries replace a function of a module or a class for a while, as export does with `max`, and
every other thread then calls the replacement. An assignment through one of these proxies for the
module or the class reaches the calling thread alone.
"""

import builtins
import functools
import importlib
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from . import shared_changes
from .blocks import Switch
from .callers import called_by_user

# The id of each dispatcher, and what tells the function that it stands for in this thread.
_dispatchers: dict[int, Callable[[], Any]] = {}


def behind(value: Any) -> Any:
    """The function that this thread would reach through `value`, if that is a dispatcher."""
    return _dispatchers[id(value)]() if id(value) in _dispatchers else value


def original(value: Any) -> Any:
    """The function that `value` has taken the place of, if it is a dispatcher."""
    return value.__wrapped__ if id(value) in _dispatchers else value


def heed_properties(kind: Any) -> None:
    """Let this module class's properties win over the same names in the module's dict.

    In warm code, Python 3.14 reads straight from the dict unless the class has a look-up hook.
    """
    if not hasattr(kind, "__getattr__"):
        kind.__getattr__ = kind.__getattribute__


class ClassAttribute:
    """Stands on a class for an attribute whose value `read(the instance, or None)` gives."""

    def __init__(self, read: Callable[[Any], Any]) -> None:
        self._read = read

    def __get__(self, instance: Any, owner: object = None) -> Any:
        return self._read(instance)


class _OwnAttributes:
    """Reads like the module. An assignment is a block, which ends when the old value is put back.

    A library's assignment also reaches the helpers that the thread starts meanwhile.
    """

    _module: Any
    _slots: dict[str, Switch]

    def __init__(self, module: Any) -> None:
        vars(self).update(_module=module, _slots={})

    def __getattr__(self, name: str) -> Any:
        own = self._slots[name].get() if name in self._slots else None
        return own or self._shared(name)

    def __setattr__(self, name: str, value: Any) -> None:
        slot, key, value = self._slots.setdefault(name, Switch()), self._key(name), original(value)
        value = None if value is self._shared(name) else value
        if (block := slot.own_block()) is None:
            if value is slot.get():
                return
            block = slot.open(for_helpers=called_by_user())
            block.ends_at = block.shared
            shared_changes.hold(key, block, functools.partial(self._prepare, name))
        elif value is None or value is block.ends_at:
            block.close()
            shared_changes.release(key, block)
        block.shared = value

    def _shared(self, name: str) -> Any:
        namespace = vars(self._module)
        return original(namespace[name] if name in namespace else getattr(self._module, name))

    def _key(self, name: str) -> Any:
        raise NotImplementedError

    def _prepare(self, name: str) -> shared_changes.Change:
        raise NotImplementedError


class _ByProperty(_OwnAttributes):
    """The module's class gets properties, so other threads never see anything but the original."""

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        vars(self)["_watchers"] = []

    @contextmanager
    def watched_by(self, watcher: Callable[[str, Any], None]) -> Iterator[None]:
        """Tell the watcher the name and the value of each attribute that any thread looks up."""
        try:
            self._watchers.append(watcher)
            with shared_changes.holding(self, functools.partial(self._prepare, "")):
                yield
        finally:
            self._watchers.remove(watcher)

    def _key(self, name: str) -> Any:
        return self

    def _prepare(self, name: str) -> shared_changes.Change:
        return shared_changes.assignment(self._module, "__class__", _with_properties(self))


@functools.cache
def _with_properties(proxy: _OwnAttributes) -> type:
    def member(name: str) -> property:
        def get(module: ModuleType) -> Any:
            if name not in vars(module):
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            for watcher in proxy._watchers[:]:
                watcher(name, vars(module)[name])
            return getattr(proxy, name)

        return property(
            get,
            lambda module, value: vars(module).__setitem__(name, value),
            lambda module: vars(module).__delitem__(name),
        )

    names = [name for name in vars(proxy._module) if name[0] != "_"]
    return module_class(type(proxy._module), {name: member(name) for name in names})


def module_class(base: type, properties: dict[str, property]) -> type:
    """A class for a module, which has these properties in place of its plain attributes."""
    members: dict[str, Any] = {**properties, "_fxtl_base": base, "__module__": base.__module__}
    # cloudpickle and dill know modules by their exact type.
    members["__reduce__"] = lambda module: (importlib.import_module, (module.__name__,))
    kind = type(base.__name__, (base,), members)
    if properties:
        heed_properties(kind)
    return kind


class _ByDispatcher(_OwnAttributes):
    """For names that are looked up in the module's dict, past any property.

    While any thread has its own function, the dict holds a plain one that asks who is calling.
    """

    swaps = 0  # how often a dispatcher has gone in or out

    def _key(self, name: str) -> Any:
        return self, name

    def _prepare(self, name: str) -> shared_changes.Change:
        dispatcher = _dispatcher(self._slots[name], self._shared(name))
        make, take_back = shared_changes.assignment(self._module, name, dispatcher)

        def noted(change: Callable[[], object]) -> None:
            vars(self)["swaps"] = self.swaps + 1
            change()

        return functools.partial(noted, make), functools.partial(noted, take_back)


# Always the same object, so that a guard on it goes on passing.
@functools.cache
def _dispatcher(slot: Switch, original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        return (slot.get() or original)(*args, **kwargs)

    _dispatchers[id(dispatch)] = lambda: slot.get() or original
    return dispatch


@functools.cache
def attributes_of(owner: Any) -> Any:
    return _ByDispatcher(owner)


@functools.cache
def properties_of(module: ModuleType) -> Any:
    return _ByProperty(module)


BUILTINS = attributes_of(builtins)
MATH = properties_of(math)
