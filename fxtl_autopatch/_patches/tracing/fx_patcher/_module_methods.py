"""Sends nn.Module.__call__ and __getattr__ to the calling thread's tracer, if it has one.

Dynamo knows both functions by identity and rejects a descriptor, so the function objects stay.
While any trace runs, their code is swapped for a copy with a prologue. With none, the cost is nil.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from types import CodeType, FunctionType
from typing import Any

import torch

from fxtl_autopatch._errors import Unfamiliar
from fxtl_autopatch._patches.tracing.fx_patcher._helper_threads import enrolled, trace_of
from fxtl_autopatch._rewrite.edits import wrap_body
from fxtl_autopatch._rewrite.recompile import compiled, edited
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state import shared_changes
from fxtl_autopatch._state.slots import Slot
from fxtl_autopatch._state.threads import Local, local

# Dynamo folds the first test to a constant, and so never sees, or guards on, the rest. The second
# lets most calls from other threads by without calling any Python.
_PROLOGUE = """
if not _fxtl_in_dynamo():
    if _fxtl_{route}_patch in _fxtl_local.values{doubt}:
        if (_fxtl_call := _fxtl_{route}.{route}({key})) is not None:
            try:
                return _fxtl_call.begin()(self, {arguments})
            finally:
                _fxtl_call.end()
BODY
"""
_MAY_HOLD_A_PROXY = " or kwargs or len(args) != 1 or type(args[0]) is not _fxtl_Tensor"

_routers: dict[FunctionType, "Router"] = {}
_inside = Local()


class Router:
    """One of the two methods, with its own code and the code that asks for a tracer."""

    def __init__(self, name: str, function: FunctionType) -> None:
        self.name, self.function = name, function
        self.plain = FunctionType(function.__code__, function.__globals__)
        self.routed: CodeType = function.__code__
        self.patch = Slot(None)  # each thread's innermost MethodPatch

    def prepare(self) -> shared_changes.Change:
        cls = torch.nn.Module
        installed = vars(cls)[self.name]
        # Not there yet when FX is imported.
        self.function.__globals__.setdefault("_fxtl_in_dynamo", torch.compiler.is_dynamo_compiling)

        def swap(code: CodeType, method: object) -> None:
            self.function.__code__ = code
            if method is not vars(cls)[self.name] and installed is not self.function:
                setattr(cls, self.name, method)

        def dispatch(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            """The user has a replacement of their own, which a trace overrides as it does ours."""
            traced = not torch.compiler.is_dynamo_compiling() and self.patch in local.values
            return (self.function if traced else installed)(module, *args, **kwargs)

        # It stands in for the user's function, which Dynamo would have traced.
        vars(dispatch)["_torchdynamo_inline"] = installed
        return partial(swap, self.routed, dispatch), partial(swap, self.plain.__code__, installed)

    def route_getattr(self, module: object, name: str) -> "RoutedCall":
        return RoutedCall(self, (id(module), name), None)

    def route_call(
        self, module: object, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> "RoutedCall | None":
        if self.patch in local.values:
            return RoutedCall(self, id(module), None)
        trace = trace_of((args, kwargs))
        return None if trace is None else RoutedCall(self, id(module), trace.joined())


class RoutedCall:
    """A tracer gets to the original method by calling the very same function a second time."""

    __slots__ = ("helping", "outer", "router", "subject")

    def __init__(
        self, router: Router, subject: object, helping: AbstractContextManager[None] | None
    ) -> None:
        self.router, self.subject, self.helping = router, subject, helping
        self.outer = getattr(_inside, "call", None)

    def begin(self) -> Callable[..., Any]:
        if self.helping is not None:
            self.helping.__enter__()
        patch = local.values.get(self.router.patch)
        call = patch, self.subject
        if patch is None or self.outer == call:
            _inside.call = None
            return self.router.plain
        _inside.call = call
        return patch.new_fn  # type: ignore[no-any-return]

    def end(self) -> None:
        _inside.call = self.outer
        if self.helping is not None:
            self.helping.__exit__(None, None, None)


class MethodPatch:
    """Stands in the patcher's list for its replacement of one of the two methods."""

    def __init__(self, router: Router, new_fn: Callable[..., Any]) -> None:
        self.router, self.new_fn = router, new_fn
        self.frame_dict, self.fn_name, self.orig_fn = torch.nn.Module, router.name, router.function
        self.outer: MethodPatch | None = None
        self.active = False

    def patch(self) -> None:
        if not self.active:
            self.outer, self.active = self.router.patch.get(), True
        self.router.patch.set(self)
        shared_changes.hold(self.router, self, self.router.prepare)
        for values in enrolled.get():
            values[self.router.patch] = self

    def revert(self) -> None:
        self.active = False
        for values in enrolled.get():
            values.pop(self.router.patch, None)
        # Torch reverts a patcher's records oldest first, so those under this one may be gone.
        patch = local.values.get(self.router.patch)
        while patch is not None and not patch.active:
            patch = patch.outer
        self.router.patch.set(patch)
        shared_changes.release(self.router, self)


def is_routed(function: FunctionType) -> bool:
    return function in _routers


def routers_for(target: Target) -> dict[str, Router]:
    """Build the routed code now, so that a torch that does not fit is found out at import."""
    home = target.other(target.get("torch.nn.Module").__module__)
    routers = {}
    for name, route, key, arguments, doubt in (
        ("__call__", "route_call", "self, args, kwargs", "*args, **kwargs", _MAY_HOLD_A_PROXY),
        ("__getattr__", "route_getattr", "self, name", "name", ""),
    ):
        function = target.get(f"_orig_module_{name.strip('_')}")
        if function.__globals__ is not vars(home.module) or function.__closure__:
            raise Unfamiliar(f"nn.Module.{name} is not PyTorch's own")
        if not ", ".join(function.__code__.co_varnames).startswith(key):
            raise Unfamiliar(f"nn.Module.{name} takes other arguments than ({key})")
        edit = wrap_body(_PROLOGUE.format(route=route, key=key, arguments=arguments, doubt=doubt))
        if function not in _routers:
            router = Router(name, function)
            router.routed = compiled(function, edited(function, home.source, [edit]))
            _routers[function] = router
        router = routers[name] = _routers[function]
        home.edits.append((function, [edit]))
        home.declare(f"torch.nn.Module.{name}", "has its edited code only while a trace runs")
        home.provide(**{route: router, f"{route}_patch": router.patch})
    home.provide(local=local, Tensor=torch.Tensor)
    return routers
