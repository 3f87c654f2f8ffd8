"""Makes some of a module's globals thread-local.

Each global becomes a property on a subclass that replaces the module's class, which serves
`module.name`, `from module import name` and `mock.patch`. The module's own functions go straight
to its dict, past any class or wrapper, so those that name the global are recompiled to use the
property too. The dict keeps the latest value that any thread has set, as on stock, for code that
another library executes in the module later. A value that such code puts there holds for everyone.
"""

import ast
import sys
from collections.abc import Callable
from functools import partial
from inspect import CO_OPTIMIZED
from types import ModuleType
from typing import Any

from .._errors import Unfamiliar
from .._state.namespaces import heed_properties, module_class
from .._state.slots import MutableSlot, Slot
from .edits import replace_nodes
from .functions import nested_code
from .recompile import Definition, Edit
from .source import Source

_DELETED = object()


def to_properties(names: set[str], *, quick: bool) -> Edit:
    """The edit that makes a function reach these globals through the module.

    `quick` reads skip the property while all threads agree on the value. They name the slot, so
    they must not be in code that a JIT traces and guards, or that is pickled by value.
    """

    def is_wanted(node: ast.AST) -> bool:
        if _binds(node) in names:
            raise Unfamiliar(f"line {vars(node)['lineno']} binds {_binds(node)} in an unusual way")
        return type(node) is ast.Name and node.id in names

    def edit(definition: Definition, source: Source) -> int:
        # No torch has a local with the name of such a global, so Python's scopes are not followed.
        for code in nested_code(vars(definition)["code"]):
            local = code.co_varnames + code.co_cellvars + code.co_freevars
            in_a_class = () if code.co_flags & CO_OPTIMIZED else code.co_names
            if namesakes := names.intersection(local + in_a_class):
                raise Unfamiliar(f"{code.co_name} has its own {min(namesakes)}")
        return replace_nodes(definition, source, names, is_wanted, partial(_access, quick=quick))

    return Edit(", ".join(sorted(names)), edit, changes=is_wanted)


def _binds(node: Any) -> str | None:
    """The name that this node assigns, where no attribute could stand in for it."""
    if isinstance(node, ast.NamedExpr):
        return node.target.id
    if isinstance(node, ast.alias):
        return node.asname or node.name.partition(".")[0]
    return getattr(node, "name", None) or getattr(node, "rest", None)  # def, except and match


def add_property(source: Source, name: str, slot: Slot) -> Callable[[], None]:
    """Serve a global from its slot. Returns what takes that back."""
    module, namespace = source.module, vars(source.module)
    slot.take_over(namespace[name], late=source.late)
    namespace.update({"_fxtl_module": module, f"_fxtl_{name}": slot})
    setattr(_own_class(module), name, _property(namespace, name, slot))
    if sys.version_info >= (3, 14):
        heed_properties(type(module))
    return partial(_remove_property, module, name, slot)


def _access(use: ast.Name, quick: bool) -> ast.expr:
    at: dict[str, Any] = {key: getattr(use, key) for key in use._attributes}

    def attribute(owner: str, name: str, context: ast.expr_context) -> ast.expr:
        return ast.Attribute(ast.Name(owner, ast.Load(), **at), name, context, **at)

    through_module = attribute("_fxtl_module", use.id, use.ctx)
    if not quick or not isinstance(use.ctx, ast.Load):
        return through_module
    holders, shared = (attribute(f"_fxtl_{use.id}", a, ast.Load()) for a in ("holders", "shared"))
    return ast.IfExp(holders, through_module, shared, **at)


def _property(namespace: dict[str, Any], name: str, slot: Slot) -> property:
    read, latest, is_own = slot.get, namespace[name], isinstance(slot, MutableSlot)

    def missing() -> Exception:
        if sys._getframe(2).f_globals is namespace:
            return NameError(f"name {name!r} is not defined")
        return AttributeError(f"module {namespace['__name__']!r} has no attribute {name!r}")

    def get(module: ModuleType) -> Any:
        if (value := namespace.get(name, _DELETED)) is latest:
            value = read() if slot.holders or is_own else slot.shared
        if value is _DELETED:
            raise missing()
        return value

    def assign(module: ModuleType, value: Any) -> None:
        nonlocal latest
        namespace[name] = latest = value
        if is_own or slot.holders or value is not slot.shared:
            slot.set(value)

    def delete(module: ModuleType) -> None:
        if read() is _DELETED:
            raise missing()
        assign(module, _DELETED)
        del namespace[name]

    return property(get, assign, delete)


def _own_class(module: ModuleType) -> type:
    base = type(module)
    if "_fxtl_base" not in vars(base):
        module.__class__ = module_class(base, {})
    return type(module)


def _isolated(kind: type) -> list[str]:
    return [name for name, member in vars(kind).items() if isinstance(member, property)]


def _remove_property(module: ModuleType, name: str, slot: Slot) -> None:
    if (value := slot.get()) is not _DELETED:
        vars(module)[name] = value
    kind: Any = type(module)
    delattr(kind, name)
    slot.holders.add(0)  # a rewritten call that is still running must go through the module
    if not _isolated(kind):
        module.__class__ = kind._fxtl_base
