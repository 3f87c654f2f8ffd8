"""Tries a patch on an outline of a module, without importing or running that module.

The outline has the module's real functions and classes, made from its bytecode, and a placeholder
for each of its other names. That is enough to tell whether every name and pattern is there.
"""

import dis
import re
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from inspect import CO_OPTIMIZED
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from .._state.slots import Slot
from .source import Source
from .target import Target

_EXTENDED, *_STORE = (dis.opmap[name] for name in ("EXTENDED_ARG", "STORE_NAME", "STORE_GLOBAL"))
_STORES = re.compile(b"%s*[%s]" % (re.escape(bytes([_EXTENDED])), re.escape(bytes(_STORE))))


class _Unknown:
    """Stands for any value."""

    def __getattr__(self, name: str) -> "_Unknown":
        return self

    def __call__(self, *args: object, **kwargs: object) -> "_Unknown":
        return self


class _OutlinedClass(type):
    """Inherited and assigned attributes are not known, so only edits can find one missing."""

    def __getattr__(cls, name: str) -> _Unknown:
        return _Unknown()


class Rehearsal(Target):
    """A target that changes nothing but its outline."""

    compiles = False

    def _source_of(self, name: str) -> Source:
        return Source(outline(name))

    def change(self, make: Callable[[], object], undo: Callable[[], object]) -> None:
        pass

    def _move(self, name: str, slot: Slot) -> None:
        pass

    def get(self, path: str) -> Any:
        if type(super().get(path.partition(".")[0])) is _OutlinedClass:
            self.has_feature(path.rpartition(".")[2], since=(0, 0))
        return super().get(path)

    def wrap_context(self, name: str, generator: Callable[..., Iterator[object]]) -> None:
        self.get(name)


def outline(name: str) -> ModuleType:
    spec = _find(name)
    module = module_from_spec(ModuleSpec(name, None))
    module.__file__, module.__loader__ = spec.origin, spec.loader
    loader: Any = spec.loader
    vars(module).update(_members(loader.get_code(name), vars(module), ""))
    return module


def _find(name: str) -> ModuleSpec:
    """Like importlib.util.find_spec, which would import the module's packages."""
    parent = name.rpartition(".")[0]
    path = _find(parent).submodule_search_locations if parent else None
    for finder in sys.meta_path:
        if spec := getattr(finder, "find_spec", lambda *_: None)(name, path):
            return spec  # type: ignore[no-any-return]
    raise ModuleNotFoundError(f"No module named {name!r}", name=name)


def _assigned(body: CodeType) -> set[str]:
    """The names that a module or a class assigns. `dis` would take half of strict mode's time."""
    operations, arguments, found = body.co_code[::2], body.co_code[1::2], set()
    for store in _STORES.finditer(operations):
        found.add(body.co_names[int.from_bytes(arguments[slice(*store.span())], "big")])
    return found


def _members(body: CodeType, namespace: dict[str, Any], prefix: str) -> dict[str, Any]:
    names = _assigned(body)
    members: dict[str, Any] = {name: _Unknown() for name in names if not name.startswith("__")}
    for number, code in enumerate(body.co_consts):
        if type(code) is not CodeType or code.co_name not in names:
            continue
        value: Any
        if code.co_flags & CO_OPTIMIZED:
            cells = tuple(CellType() for _ in code.co_freevars)
            value = FunctionType(code, namespace, closure=cells)
            value.__qualname__ = prefix + code.co_name
        else:
            inner = _members(code, namespace, f"{prefix}{code.co_name}.")
            inner = {k: v for k, v in inner.items() if k not in ("__qualname__", "__slots__")}
            value = _OutlinedClass(code.co_name, (), inner | {"__module__": namespace["__name__"]})
        # A property's getter and setter have one name, and both are to be found.
        members[code.co_name] = members[f"{code.co_name} {number}"] = value
    return members
