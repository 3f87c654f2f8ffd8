"""Keeps Dynamo from compiling or tracing this package's own functions.

Inside a compiled call, Dynamo is offered every Python frame. Ours would count as compiles, and
would trip `fullgraph=True` and the `fail_on_recompile` stance.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from .._rewrite.functions import nested_code, reachable_functions
from .._state.callers import programs

_HOME = os.path.dirname(os.path.dirname(__file__))
# Not `_races`, whose functions are there to be compiled.
_FOLDERS = ["_compiler", "_context_managers", "_kernel_choices", "_random"]
_FOLDERS += ["_rewrite", "_runtime", "_state"]
_PREFIXES = tuple(f"fxtl_autopatch.{folder}" for folder in (*_FOLDERS, "_patches"))
# Dynamo traces a patch's `traced.py` as part of a caller, but does not compile it by itself. Its
# `race.py` is there to be compiled.
_LEFT_TO_DYNAMO = ("traced.py", "race.py")

_hidden: set[str] = set()


def _eval_frame() -> Any:
    """On torch 2.4 this module is not in sys.modules."""
    return getattr(getattr(sys.modules.get("torch._C"), "_dynamo", None), "eval_frame", None)


@contextmanager
def outside_dynamo() -> Iterator[None]:
    """For patching, since a compiled function can set off an import."""
    set_callback = getattr(_eval_frame(), "set_eval_frame", lambda callback: None)
    callback = set_callback(None)
    try:
        yield
    finally:
        set_callback(callback)


def hide_package() -> None:
    """Hide the modules that have been loaded so far, once Dynamo has been."""
    api, rules = _eval_frame(), sys.modules.get("torch._dynamo.trace_rules")
    if api is None or rules is None:
        return
    if "rules" not in _hidden and hasattr(rules, "_recompile_re") and "SKIP_DIRS" in vars(rules):
        _hidden.add("rules")
        rules.SKIP_DIRS.extend(os.path.join(_HOME, folder, "") for folder in _FOLDERS)
        rules.SKIP_DIRS.extend(_paths_in_patches())
        rules._recompile_re()
    skip = _skipper(api)
    # This runs after each patched import, over thousands of names, and `in` is the quicker test.
    loaded = [name for name in list(sys.modules) if "fxtl" in name and name.startswith(_PREFIXES)]
    for name in {"fxtl_autopatch", *loaded} - _hidden:
        module = sys.modules[name]
        if not (name in programs or getattr(module.__spec__, "_initializing", False)):
            _hidden.add(name)
            for function in reachable_functions(module):
                for code in nested_code(function.__code__):
                    skip(code)


def _paths_in_patches() -> set[str]:
    """Dynamo skips any path that begins with one that it is given, and knows no exceptions. So it
    is given the files of the patches, with one entry for all in a folder that begin with "_"."""
    return {
        os.path.join(folder, "_" if name.startswith("_") else name)
        for folder, _, names in os.walk(os.path.join(_HOME, "_patches"))
        for name in names
        if name.endswith(".py") and name not in _LEFT_TO_DYNAMO
    }


def _skipper(api: Any) -> Callable[[object], object]:
    if not hasattr(api, "set_code_exec_strategy"):
        return getattr(api, "skip_code", id)
    strategy = api._FrameExecStrategy(api._FrameAction.SKIP, api._FrameAction.DEFAULT)
    return lambda code: api.set_code_exec_strategy(code, strategy)
