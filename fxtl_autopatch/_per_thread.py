"""Makes some of a module's globals thread-local. Knows nothing of torch.

Each global becomes a property on a subclass that replaces the module's class, which serves
`module.name`, `from module import name` and `mock.patch`. The module's own functions go straight
to its dict, past any class or wrapper, so those that name the global are recompiled to use the
property too.
"""

import ast
import importlib
import sys
from collections.abc import Callable, Collection, Mapping
from functools import partial
from types import ModuleType
from typing import Any

from ._errors import Unfamiliar
from ._recompile import edit_in_place
from ._scopes import redirect
from ._source import Source
from ._threads import Fresh, Slot, local

_DELETED = object()


def isolate(
    source: Source,
    slots: Mapping[str, Slot],
    on_undo: Callable[[Callable[[], object]], None],
    hot: Collection[str] = (),
) -> None:
    """Move the named globals into their slots. The calling thread keeps the present values.

    Reads of the `hot` names skip the property while all threads agree on the value. That test is
    on state that other threads change, so it must not be in code that a JIT traces and guards.
    """
    module, names = source.module, set(slots)
    namespace = vars(module)
    if missing := names - namespace.keys():
        raise Unfamiliar(f"it has no global called {', '.join(sorted(missing))}")
    functions = source.naming(names)
    source.check_idle(functions)

    kind = _own_class(module)
    namespace["_fxtl_module"] = module
    for name, slot in slots.items():
        slot.set(namespace[name])
        namespace[f"_fxtl_{name}"] = slot
        setattr(kind, name, _property(namespace, name, slot))
        on_undo(partial(_remove_property, module, name, slot))

    lines = sorted(number for name in names for number in source.mentions(name))
    edit = redirect(names, lines, lambda use: _access(use, use.id in hot))
    for function in functions:
        if undo := edit_in_place(function, source, edit):
            on_undo(undo)
    for name in names:
        on_undo(partial(_put_back, namespace, name, slots[name]))
        del namespace[name]


def _access(use: ast.Name, hot: bool) -> ast.expr:
    at: dict[str, Any] = {key: getattr(use, key) for key in use._attributes}

    def attribute(owner: str, name: str, context: ast.expr_context) -> ast.expr:
        return ast.Attribute(ast.Name(owner, ast.Load(), **at), name, context, **at)

    through_module = attribute("_fxtl_module", use.id, use.ctx)
    if not hot or not isinstance(use.ctx, ast.Load):
        return through_module
    holders, shared = (attribute(f"_fxtl_{use.id}", a, ast.Load()) for a in ("holders", "shared"))
    return ast.IfExp(holders, through_module, shared, **at)


def _property(namespace: dict[str, Any], name: str, slot: Slot) -> property:
    read, write = slot.get, slot.set

    def missing() -> Exception:
        if sys._getframe(2).f_globals is namespace:
            return NameError(f"name {name!r} is not defined")
        return AttributeError(f"module {namespace['__name__']!r} has no attribute {name!r}")

    def get_own(module: ModuleType) -> Any:
        # A second Python call would double the cost of a read.
        value = local.values.get(slot, _DELETED)
        if value is _DELETED and (value := read()) is _DELETED:
            raise missing()
        return value

    def get_mostly_shared(module: ModuleType) -> Any:
        value = local.values.get(slot, slot.shared) if slot.holders else slot.shared
        if value is _DELETED:
            raise missing()
        return value

    def delete(module: ModuleType) -> None:
        if read() is _DELETED:
            raise missing()
        write(_DELETED)

    def set_mostly_shared(module: ModuleType, value: Any) -> None:
        if slot.holders or value is not slot.shared:
            write(value)

    if isinstance(slot, Fresh):
        return property(get_own, lambda module, value: write(value), delete)
    return property(get_mostly_shared, set_mostly_shared, delete)


def _own_class(module: ModuleType) -> type:
    base = type(module)
    if "_fxtl_base" not in vars(base):

        def listing(self: ModuleType) -> list[str]:
            return [*base.__dir__(self), *_isolated(type(self))]

        members = {
            "_fxtl_base": base,
            "__module__": base.__module__,
            "__dir__": listing,
            # cloudpickle and dill know modules by their exact type.
            "__reduce__": lambda self: (importlib.import_module, (self.__name__,)),
        }
        module.__class__ = type(base.__name__, (base,), members)
    return type(module)


def _isolated(kind: type) -> list[str]:
    return [name for name, member in vars(kind).items() if isinstance(member, property)]


def _put_back(namespace: dict[str, Any], name: str, slot: Slot) -> None:
    if (value := slot.get()) is not _DELETED:
        namespace[name] = value


def _remove_property(module: ModuleType, name: str, slot: Slot) -> None:
    kind: Any = type(module)
    delattr(kind, name)
    slot.holders.add(0)  # a rewritten call that is still running must go through the module
    if not _isolated(kind):
        module.__class__ = kind._fxtl_base
