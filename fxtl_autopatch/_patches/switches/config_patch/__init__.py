"""One thread's compiler options reach the others, from `with config.patch(...)` and from
`torch.compile(dynamic=...)`, which patches on every call.

Both write to the one config of the process, so the options leak to other threads, and overlapping
patches leave them set. Now patched options hold only for the thread that has patched them, and its
helpers. A plain assignment stays process-wide.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from fxtl_autopatch._compiler.config_options import is_per_context, switches
from fxtl_autopatch._rewrite.edits import prologue, require, within
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state.blocks import Block, Entry, leaving, own_entry
from fxtl_autopatch._state.callers import called_by_user
from fxtl_autopatch._state.helpers import lent
from fxtl_autopatch._state.slots import copy_for_helper
from fxtl_autopatch._state.threads import Values, current, local

PATCH = Patch("config.patch() and dynamic= leaking or sticking", needed_until=(2, 12))


@PATCH.step("torch.utils._config_module")
def apply(target: Target) -> None:
    target.unless_fixed(is_per_context())
    # One patch can decorate a function that many threads call, so each entry has its own `prior`.
    target.edit(
        "ConfigModule.patch",
        require("prior.clear()"),
        within("_fxtl_entering(self, config, changes, _fxtl_by_user) as prior", of="__enter__"),
        within("_fxtl_leaving(self) as prior", of="__exit__"),
        prologue("_fxtl_by_user = _fxtl_called_by_user()"),
        entering=_entering,
        leaving=leaving,
        called_by_user=called_by_user,
    )
    target.replace("ConfigModule._make_closure_patcher", lambda stock: _make_closure_patcher)
    target.declare("torch._dynamo.config", "and its kin have a property for each patched option")
    # The cached hash may be of another thread's options.
    target.edit(
        "ConfigModule.get_hash", require("self._is_dirty"), prologue("self._is_dirty = True")
    )


@contextmanager
def _entering(patch: Any, config: Any, changes: Any, by_user: bool) -> Iterator[dict[str, Any]]:
    earlier = own_entry(patch)  # PyTorch has an error for entering twice
    options = switches(config, getattr(patch, "changes", changes))
    with Entry(patch, options, by_user=by_user) as entry:
        yield (earlier or entry).saved


def _make_closure_patcher(config: Any, **changes: Any) -> Callable[[], Callable[[], None]]:
    settings = [(switch, changes[key]) for key in changes for switch in switches(config, [key])]
    for switch, _ in settings:
        # This runs on every warm call, so these blocks are not registered one by one.
        switch.holders.add(None)

    def change() -> Callable[[], None]:
        values, outer = local.values, {}
        for switch, value in settings:
            outer[switch] = values.get(switch, ())
            values[switch] = (Block(switch, value),)
        return lambda: values.update(outer)

    return change


@PATCH.step("torch._inductor.async_compile", "torch._inductor.select_algorithm")
def pools(target: Target) -> None:
    """Inductor's worker threads build kernels for the compiling thread, under its options."""
    target.unless_fixed(is_per_context())

    def helping(stock: Any) -> type:
        def submit(self: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
            values = copy_for_helper(current())
            return stock.submit(self, _run_with, values, function, args, kwargs)

        return type(stock.__name__, (stock,), {"submit": submit})

    target.replace("ThreadPoolExecutor", helping)


def _run_with(values: Values, function: Any, args: Any, kwargs: Any) -> Any:
    with lent(values):
        return function(*args, **kwargs)
