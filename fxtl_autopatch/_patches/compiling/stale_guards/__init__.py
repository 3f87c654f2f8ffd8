"""Compiled code keeps a value that another thread changed during the compile. Dynamo builds a
graph's guards from the live objects, long after it has traced them.

If another thread has called `model.eval()` or changed a temperature in between, the guards describe
the new value and the graph holds the old one, for good. Now each guarded value is compared with the
one that was traced, and a graph that is out of date serves only the call that made it.

A compile also runs some of the program's code, such as a function under `assume_constant_result`.
If every other thread has stayed in one wait, a change is the compile's own, and stays as on stock.
"""

from collections import OrderedDict
from contextlib import AbstractContextManager
from types import FunctionType, MethodType
from typing import Any

import torch

from fxtl_autopatch._compiler.cache_entries import add_guard
from fxtl_autopatch._rewrite.edits import prologue, surround, within, wrap_body
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state.company import others_may_compute, waits_of_others
from fxtl_autopatch._state.namespaces import original
from fxtl_autopatch._state.slots import Slot

PATCH = Patch("a graph keeping a value that changed as it compiled", needs=(), counts=True)

_SCALARS = (
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    type(None),
    torch.dtype,
    torch.device,
    torch.Size,
)
_CONTAINERS = (list, tuple, set, dict, OrderedDict)
_BY_VALUE = ("EQUALS_MATCH", "CONSTANT_MATCH")
_BY_IDENTITY = ("ID", "BOOL", "NONE", "FUNCTION", "CLOSURE", "BUILTIN", "CLASS", "MODULE")
_MOVED_BY_TRACING = ("JVP_NESTING", "._current_level")
_compile = Slot(None)


def _name(source: Any) -> str:
    return str(source.name() if callable(source.name) else source.name)


def _constant(value: Any, depth: int = 3) -> Any:
    """What a guard on equality sees of a value, as far as that can be told without running code."""
    kind = type(value)
    if kind in _SCALARS:
        return repr(value) if kind is float else value  # a NaN is not equal to itself
    if kind in _CONTAINERS and depth:
        return [_constant(item, depth - 1) for item in tuple(value)]
    return kind


class _Traced:
    """A value as it was when Dynamo read it."""

    def __init__(self, value: Any) -> None:
        self.value, self.kind = original(value), type(value)
        self.items = tuple(value) if self.kind in _CONTAINERS else None
        self.attributes = self.tensor = None
        if issubclass(self.kind, torch.Tensor):
            with torch._C.DisableTorchFunction():
                self.tensor = value.dtype, value.requires_grad
        elif issubclass(self.kind, torch.nn.Module):
            self.attributes = object.__getattribute__(value, "__dict__").copy()

    def _identity(self) -> Any:
        value = self.value.__func__ if self.kind is MethodType else self.value
        return id(value.__code__ if type(value) is FunctionType else value)

    def differs(self, now: "_Traced", guard: Any) -> bool:
        """Whether the guard, which has been built from `now`, would have come out otherwise."""
        kind = getattr(getattr(guard.create_fn, "func", guard.create_fn), "__name__", "")
        if hasattr(self.kind, "cls_to_become") or "Uninitialized" in self.kind.__name__:
            return False  # tracing changes a lazy layer
        if kind in _BY_VALUE or self.kind in _SCALARS:
            if kind == "TYPE_MATCH" or self.kind is not now.kind:
                return self.kind is not now.kind
            if self.items is not None:
                return bool(_constant(self.items) != _constant(now.items))
            return bool(_constant(self.value) != _constant(now.value))
        if kind.removesuffix("_MATCH") in _BY_IDENTITY:
            return bool(self._identity() != now._identity())
        if "LENGTH" in kind:
            return len(self.items or ()) != len(now.items or ())
        if "KEYS" in kind:
            return bool(_constant(self.items) != _constant(now.items))
        if self.attributes is not None and now.attributes is not None:
            if kind == "HASATTR" and (name := getattr(guard.create_fn, "keywords", {}).get("attr")):
                return (name in self.attributes) != (name in now.attributes)
            if kind == "NN_MODULE":
                return self.attributes.get("training") is not now.attributes.get("training")
        if kind == "TYPE_MATCH":
            return self.kind is not now.kind
        return kind == "TENSOR_MATCH" and self.tensor != now.tensor


class _Compile:
    def __init__(self) -> None:
        self.traced: dict[str, _Traced] = {}
        self.is_stale, self.waits = False, waits_of_others()


def _compiling() -> AbstractContextManager[None]:
    return _compile.set_to(_Compile() if others_may_compute() else None)


def _note(builder: Any, value: Any) -> None:
    if (current := _compile.get()) is not None:
        try:
            name = _name(builder.source)
        except NotImplementedError:  # a source that no guard can name
            return
        if not name.endswith(_MOVED_BY_TRACING):
            current.traced[name] = _Traced(value)


def _compare(guard: Any, builder: Any, result: Any) -> Any:
    current = _compile.get()
    if current is not None and (then := current.traced.get(guard.name)) is not None:
        by_name = "name" in builder.get.__code__.co_varnames[:2]
        now = _Traced(builder.get(guard.name if by_name else guard))
        current.is_stale |= then.differs(now, guard)
    return result


def _disarm(guards: Any) -> None:
    """The entry stays in the cache, so that a value that keeps changing meets the usual limit."""
    current = _compile.get()
    if current is not None and current.is_stale and current.waits != waits_of_others():
        manager = getattr(guards, "guard_manager", None) or guards.check_fn
        add_guard(manager, lambda _: False, "another thread changed a value during the compile")
        PATCH.prevented += 1


@PATCH.step("torch._dynamo.convert_frame")
def frames(target: Target) -> None:
    target.edit("ConvertFrameAssert.__call__", within("_fxtl_traced()"), traced=_compiling)


@PATCH.step("torch._dynamo.variables.builder")
def values(target: Target) -> None:
    target.edit("VariableBuilder.__call__", prologue("_fxtl_note(self, value)"), note=_note)


@PATCH.step("torch._dynamo.guards")
def guards(target: Target) -> None:
    comparing = "_fxtl_compare(self, builder, HERE)"
    edit = surround("return self.create_fn()", by="BODY", returning=comparing)
    target.other("torch._guards").edit("Guard.create", edit, compare=_compare)
    edit = wrap_body("BODY\n_fxtl_disarm(self)")
    target.edit("CheckFunctionManager.__init__", edit, disarm=_disarm)
