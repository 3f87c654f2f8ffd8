"""Compiled code reads and writes a module's installed `__dict__` directly, past the hook that
leads each thread to its own. While a module has several, a guard would pass on another thread's
values, and an assignment would land in that thread's dict. So both are built to use the hook.

Code may be compiled long before a second thread starts, so this is done in every compile. The
bytecode names nothing of this package's, for torch may store it.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from . import _dicts


def _has_own_hook(module: Any) -> bool:
    return _dicts.without_hook(type(module).__getattribute__) is not object.__getattribute__


@cache
def _reader_of(name: str) -> Callable[[Any], Any]:
    """Guards that are given the same reader share one read."""
    return partial(_dicts.read, name=name)


def guarding_dict(manager: Any, value: Any) -> Any:
    """Stands for `manager.get_generic_dict_manager`, where the manager guards `value`."""
    if not isinstance(value, torch.nn.Module):
        return manager.get_generic_dict_manager
    # `vars` runs no Python unless the class has a hook.
    reader = _reader_of("__dict__") if _has_own_hook(value) else vars
    return partial(manager.lambda_manager, python_lambda=reader)


def guarding_attribute(manager: Any, value: Any) -> Any:
    """Stands for `manager.generic_getattr_manager`, which guards `super().__getattribute__()`."""
    if not isinstance(value, torch.nn.Module):
        return manager.generic_getattr_manager
    return lambda attr, **rest: manager.lambda_manager(python_lambda=_reader_of(attr), **rest)


def is_plain_attribute(variable: Any, name: str) -> bool:
    """Whether the traced object is a module, and this attribute just an entry of its dict."""
    module = variable.value
    kind: Any = type(module)
    if not isinstance(module, torch.nn.Module):
        return False
    if not variable.needs_slow_setattr() and kind.__setattr__ is not object.__setattr__:
        return False  # torch 2.4 leaves it to `Module.__setattr__`, which may register a buffer
    return not _has_own_hook(module) and not _dicts.is_managed(module, name)


def assignment(generator: Any, variable: Any, name: str, value: Any) -> list[Any]:
    """Generate `module.__dict__[name] = value`. Dynamo loads the operands of all assignments before
    it makes any, so this returns the instructions that come later."""
    generator(value)
    generator(variable)
    store = torch._dynamo.bytecode_transformation.create_instruction("STORE_SUBSCR")
    return [generator.create_load_attr("__dict__"), generator.create_load_const(name), store]
