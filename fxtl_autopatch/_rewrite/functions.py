"""A function that an edit missed would go on using the shared state. This finds all the functions
that a module defines, wherever decorators have put them.
"""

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
            if _is_defined_in(namespace, value):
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
    functions = (value for value in gc.get_referrers(namespace) if type(value) is FunctionType)
    return [function for function in functions if _is_defined_in(namespace, function)]


def _is_defined_in(namespace: dict[str, Any], function: FunctionType) -> bool:
    code = function.__code__
    is_a_body = not code.co_flags & CO_OPTIMIZED  # of the module or of a class
    # Python 3.14 makes `__annotate__`, which is in no source.
    return function.__globals__ is namespace and not is_a_body and code.co_name != "__annotate__"
