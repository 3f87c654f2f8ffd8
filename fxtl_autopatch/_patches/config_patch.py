"""`with config.patch(...)`, and `torch.compile(dynamic=...)`, which patches on every call.

Both write to the one config of the process, so the options leak to other threads, and overlapping
patches leave them set. Now an option that is being patched has a value for that thread alone. A
plain assignment stays process-wide.
"""

import functools
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

from .._errors import NotNeeded, Unfamiliar
from .._target import Target
from .._threads import current, only_thread
from ._config_options import Option, option, snapshot


def _require_shared_config(source_of_config: Any) -> None:
    if hasattr(source_of_config, "ContextVar"):
        raise NotNeeded("PyTorch keeps this per thread itself")


def apply(target: Target) -> None:
    _require_shared_config(target.module)
    codes = target.get("ConfigModule.patch").__code__
    if not {"prior", "changes"} <= set(codes.co_cellvars):
        raise Unfamiliar("ConfigModule.patch has changed shape")
    target.replace("ConfigModule.patch", _scoped)
    target.replace("ConfigModule._make_closure_patcher", lambda stock: _make_closure_patcher)
    target.replace("ConfigModule.get_hash", _uncached)


def _scoped(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def patch(config: Any, /, *args: Any, **kwargs: Any) -> Any:
        made = stock(config, *args, **kwargs)
        kind = type(made)  # a class of its own for each patch
        stock_enter, stock_exit = kind.__enter__, kind.__exit__

        def enter(self: Any) -> None:
            values = current()
            if kind in values:  # entered twice: PyTorch has an error for that
                return _with_prior(stock_enter, values[kind][0])(self)  # type: ignore[no-any-return]
            changes = getattr(self, "changes", None) or _cells(stock_enter).get("changes")
            changes = changes.cell_contents if type(changes) is CellType else changes or ()
            # One patch can decorate a function that many threads call.
            prior = CellType({})
            options = [found for key in changes if (found := option(config, key))]
            values[kind] = prior, options
            for found in options:
                found.open()
            try:
                _with_prior(stock_enter, prior)(self)
            except BaseException:
                _close(values.pop(kind)[1])
                raise

        def leave(self: Any, *error: Any) -> None:
            prior, options = current().pop(kind, (CellType({}), []))
            try:
                _with_prior(stock_exit, prior)(self, *error)
            finally:
                _close(options)

        kind.__enter__, kind.__exit__ = enter, leave
        return made

    return patch


def _close(options: list[Option]) -> None:
    for found in options:
        found.close()


def _cells(function: Any) -> dict[str, Any]:
    return dict(zip(function.__code__.co_freevars, function.__closure__, strict=True))


def _with_prior(function: Any, prior: CellType) -> Any:
    cells = _cells(function) | {"prior": prior}
    return FunctionType(function.__code__, function.__globals__, closure=tuple(cells.values()))


def _make_closure_patcher(config: Any, **changes: Any) -> Callable[[], Callable[[], None]]:
    settings = [(option(config, key, follow_alias=False), value) for key, value in changes.items()]

    def change() -> Callable[[], None]:
        # This runs on every warm call with dynamic=, hence the switches' insides.
        values = current()
        me, outer = id(values), []
        for switch, value in settings:
            outer.append((switch, values.get(switch, switch)))
            switch.holders.add(me)
            values[switch] = value

        def revert() -> None:
            for switch, value in outer:
                if value is switch:
                    values.pop(switch, None)
                    switch.holders.discard(me)
                else:
                    values[switch] = value

        return revert

    return change


def _uncached(stock: Callable[[Any], bytes]) -> Callable[[Any], bytes]:
    @functools.wraps(stock)
    def get_hash(config: Any) -> bytes:
        if not only_thread():  # the cached hash may be of another thread's view
            config._is_dirty = True
        return stock(config)

    return get_hash


def pools(target: Target) -> None:
    """Inductor's worker threads build kernels for the compiling thread, under its options."""
    _require_shared_config(target.get("torch.utils._config_module"))
    target.only_with("ThreadPoolExecutor(")

    def carrying(stock: Any) -> type:
        def submit(self: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
            return stock.submit(self, _run_with, snapshot(), function, args, kwargs)

        return type(stock.__name__, (stock,), {"submit": submit})

    target.replace("ThreadPoolExecutor", carrying)


def _run_with(patched: dict[Option, Any], function: Any, args: Any, kwargs: Any) -> Any:
    try:
        for found, value in patched.items():
            found.open()
            found.set(value)
        return function(*args, **kwargs)
    finally:
        _close(list(patched))
