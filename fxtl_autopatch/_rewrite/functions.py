"""Finds the functions that a module defines, wherever decorators have put them."""

import functools
import gc
from inspect import CO_OPTIMIZED
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

_LruCache = type(functools.lru_cache(int))


def nested_code(code: CodeType) -> list[CodeType]:
    """`code`, and all the code that is defined inside it."""
    found = [code]
    for outer in found:
        found += [constant for constant in outer.co_consts if type(constant) is CodeType]
    return found


def reachable_functions(module: ModuleType, *start: Any) -> list[FunctionType]:
    """The module's functions that `start` leads to, or else that its namespace does, which is
    nearly always all of them."""
    namespace = vars(module)
    found, seen = [], set()
    pending = list(start or namespace.values())
    for value in pending:
        kind = type(value)
        if kind is FunctionType:
            if value in seen:
                continue
            seen.add(value)
            if value.__globals__ is namespace:
                found.append(value)
            if value.__closure__:
                pending += gc.get_referents(*value.__closure__)
        elif issubclass(kind, type):
            if id(value) not in seen and vars(value).get("__module__") == module.__name__:
                seen.add(id(value))
                pending += vars(value).values()
        elif kind is staticmethod or kind is classmethod:
            pending.append(value.__func__)
        elif kind is property:
            pending += (value.fget, value.fset, value.fdel)
        elif kind is MethodType:
            pending.append(value.__func__)
        elif kind is _LruCache:
            pending.append(value.__wrapped__)
    return found


def all_functions(module: ModuleType) -> list[FunctionType]:
    """Every live function of the module. Exact, but it walks the whole heap."""
    namespace = vars(module)
    return [
        value
        for value in gc.get_referrers(namespace)
        if type(value) is FunctionType
        and value.__globals__ is namespace
        and value.__code__.co_flags & CO_OPTIMIZED  # not the body of the module or of a class
        and value.__code__.co_name != "__annotate__"  # made by Python 3.14, and in no source
    ]
