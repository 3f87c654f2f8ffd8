"""Keeps Dynamo from compiling this package's own functions.

Inside a compiled call, Dynamo is offered every Python frame. Ours would count as compiles, and
would trip `fullgraph=True` and the `fail_on_recompile` stance.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FunctionType, ModuleType
from typing import Any

from ._functions import nested_code, reachable_functions

_hidden: set[str] = set()


def _eval_frame() -> Any:
    return sys.modules.get("torch._C._dynamo.eval_frame")


@contextmanager
def outside_dynamo() -> Iterator[None]:
    """For patching, since a compiled function can set off an import."""
    set_callback = getattr(_eval_frame(), "set_eval_frame", lambda callback: None)
    callback = set_callback(None)
    try:
        yield
    finally:
        set_callback(callback)


def hide(function: FunctionType) -> None:
    api = _eval_frame()
    for code in nested_code(function.__code__):
        if hasattr(api, "set_code_exec_strategy"):
            action = api._FrameAction
            api.set_code_exec_strategy(code, api._FrameExecStrategy(action.SKIP, action.DEFAULT))
        elif hasattr(api, "skip_code"):
            api.skip_code(code)


def hide_package() -> None:
    if _eval_frame() is None or "torch._dynamo" not in sys.modules:
        return
    # A submodule becomes an attribute of its package once it has been run.
    packages = [sys.modules[f"fxtl_autopatch{name}"] for name in ("", "._patches")]
    for module in [*packages, *(v for package in packages for v in list(vars(package).values()))]:
        name = module.__name__ if type(module) is ModuleType else ""
        if name in _hidden or not name.startswith("fxtl_autopatch") or "._scenarios" in name:
            continue
        _hidden.add(name)
        for function in reachable_functions(module):
            hide(function)
