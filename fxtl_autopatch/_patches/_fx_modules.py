"""Sends nn.Module.__call__ and __getattr__ to the calling thread's tracer, if it has one.

Dynamo knows both functions by identity and rejects a descriptor, so the function objects stay.
While any trace runs, their code is swapped for a copy with a prologue. With none, the cost is nil.
"""

import sys
from collections.abc import Callable
from functools import partial
from itertools import islice
from types import FunctionType
from typing import Any

import torch

from .. import _holds
from .._edits import wrap_body
from .._errors import Unfamiliar
from .._recompile import recompiled
from .._target import Target
from .._threads import Local, Values, current, local

# Dynamo folds the first test to a constant, and so never sees, or guards on, the rest. The second
# lets most calls from other threads by without calling any Python.
_PROLOGUE = """
if not _fxtl_in_dynamo() and (_fxtl_{route} in _fxtl_local.values{doubt}):
    if (_fxtl_step := _fxtl_{route}.{route}({key})) is not None:
        try:
            return _fxtl_step.begin()(self, {arguments})
        finally:
            _fxtl_step.end()
BODY
"""
_MAY_HOLD_A_PROXY = " or kwargs or len(args) != 1 or type(args[0]) is not _fxtl_Tensor"

_routers: dict[FunctionType, "Router"] = {}
_traces: dict[int, Values] = {}  # id(tracer) -> the values of the thread that runs it
_inside = Local()


class Router:
    def __init__(self, name: str, function: FunctionType, routed: FunctionType) -> None:
        self.name, self.function, self.routed = name, function, routed
        self.plain = _copy(function, function.__code__)

    def prepare(self) -> _holds.Change:
        cls = torch.nn.Module
        installed = vars(cls)[self.name]
        # Not there yet when FX is imported.
        self.function.__globals__.setdefault("_fxtl_in_dynamo", torch.compiler.is_dynamo_compiling)

        def swap(code_of: FunctionType, method: object) -> None:
            self.function.__code__ = code_of.__code__
            if method is not vars(cls)[self.name] and installed is not self.function:
                setattr(cls, self.name, method)

        def dispatch(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            """The user has a replacement of their own, which a trace overrides as it does ours."""
            traced = not torch.compiler.is_dynamo_compiling() and current().get(self)
            return (self.function if traced else installed)(module, *args, **kwargs)

        return partial(swap, self.routed, dispatch), partial(swap, self.plain, installed)

    def route_getattr(self, module: object, name: str) -> "Step":
        return Step(local.values[self], (id(module), name), None)

    def route_call(
        self, module: object, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> "Step | None":
        patch = local.values.get(self)
        if patch is not None:
            return Step(patch, id(module), None)
        # A helper thread that is handed a Proxy is working for that Proxy's trace.
        owner = owner_of((args, kwargs))
        patch = owner and owner.get(self)
        return Step(patch, id(module), owner) if patch else None


class Step:
    """One routed call. A tracer gets to the original method by calling the very same function."""

    __slots__ = ("outer", "own", "owner", "visit")

    def __init__(self, patch: "MethodPatch", what: object, owner: Values | None) -> None:
        self.visit, self.owner = (patch, what), owner
        self.outer = getattr(_inside, "visit", None)
        self.own = owner and current()

    def begin(self) -> Callable[..., Any]:
        if self.owner is not None:
            local.values = self.owner
        patch = self.visit[0]
        if self.outer == self.visit:
            _inside.visit = None
            return patch.router.plain
        _inside.visit = self.visit
        return patch.new_fn

    def end(self) -> None:
        _inside.visit = self.outer
        if self.owner is not None:
            local.values = self.own


class MethodPatch:
    """Stands in the patcher's list for its replacement of one of the two methods."""

    def __init__(self, router: Router, new_fn: Callable[..., Any]) -> None:
        self.router, self.new_fn = router, new_fn
        self.frame_dict, self.fn_name, self.orig_fn = torch.nn.Module, router.name, router.function
        self.outer: MethodPatch | None = None
        self.active = False
        cells = getattr(new_fn, "__closure__", None) or ()
        names = new_fn.__code__.co_freevars if cells else ()
        self.tracer = id(cells[names.index("self")].cell_contents) if "self" in names else 0

    def patch(self) -> None:
        values = current()
        if not self.active:
            self.outer, self.active = values.get(self.router), True
        values[self.router] = self
        _traces[self.tracer] = values
        _holds.hold(self.router, self, self.router.prepare)

    def revert(self) -> None:
        values = current()
        self.active = False
        # Torch reverts a patcher's records oldest first, so those under this one may be gone.
        patch = values.get(self.router)
        while patch is not None and not patch.active:
            patch = patch.outer
        if patch is None:
            values.pop(self.router, None)
        else:
            values[self.router] = patch
        _traces.pop(self.tracer, None)
        _holds.release(self.router, self)


def owner_of(value: object, depth: int = 4) -> Values | None:
    """The values of the thread whose trace a Proxy in `value` belongs to."""
    kind = type(value)
    if issubclass(kind, torch.fx.Proxy):
        return _traces.get(id(vars(value).get("tracer")))
    if depth and issubclass(kind, (tuple, list, dict)):
        container: Any = value
        # The first few will do, and a bystander should not pay for having long lists.
        items = dict.values(container) if issubclass(kind, dict) else container
        try:
            items = list(islice(items, 32))
        except RuntimeError:  # another thread is changing it
            return None
        for item in items:
            if type(item) is not torch.Tensor and (owner := owner_of(item, depth - 1)):
                return owner
    return None


def is_routed(function: FunctionType) -> bool:
    return function in _routers


def _copy(function: FunctionType, code: Any) -> FunctionType:
    return FunctionType(code, function.__globals__, None, function.__defaults__)


def routers_for(target: Target) -> dict[str, Router]:
    """Build the routed code now, so that a torch that does not fit is found out at import."""
    home = target.other(sys.modules[target.get("torch.nn.Module").__module__])
    routers = {}
    for name, route, key, arguments, doubt in (
        ("__call__", "route_call", "self, args, kwargs", "*args, **kwargs", _MAY_HOLD_A_PROXY),
        ("__getattr__", "route_getattr", "self, name", "name", ""),
    ):
        function = target.get(f"_orig_module_{name.strip('_')}")
        code = function.__code__
        if function.__globals__ is not vars(home.module) or function.__closure__:
            raise Unfamiliar(f"nn.Module.{name} is not PyTorch's own")
        if not ", ".join(code.co_varnames).startswith(key):
            raise Unfamiliar(f"nn.Module.{name} takes other arguments than it did")
        if function not in _routers:
            prologue = _PROLOGUE.format(route=route, key=key, arguments=arguments, doubt=doubt)
            routed = recompiled(function, home.source, [wrap_body(prologue)], code)[0]
            _routers[function] = Router(name, function, _copy(function, routed))
        routers[name] = _routers[function]
        home.provide(**{route: routers[name]})
    home.provide(local=local, Tensor=torch.Tensor)
    return routers
