"""Keeps Dynamo from compiling or tracing this package's own functions.

Inside a compiled call, Dynamo is offered every Python frame. Ours would count as compiles, and
would trip `fullgraph=True` and the `fail_on_recompile` stance.
"""

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from .._rewrite.functions import nested_code, reachable_functions
from .._state.callers import programs

_HOME = os.path.dirname(os.path.dirname(__file__)).replace(os.sep, "/")
# Not `_races`, whose functions are there to be compiled.
_FOLDERS = "_compiler _context_managers _kernel_choices _patches _random _rewrite _runtime _state"
_PREFIXES = tuple(f"fxtl_autopatch.{folder}" for folder in _FOLDERS.split())
# Dynamo traces a patch's `traced.py` as part of a caller, but does not compile it by itself. Its
# `race.py` is there to be compiled.
_FILES = rf"{re.escape(_HOME)}/(?:{_FOLDERS.replace(' ', '|')})/(?!.*/(?:traced|race)\.py$)"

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
    if "rules" not in _hidden and {"_recompile_re", "SKIP_DIRS_RE"} <= vars(rules).keys():
        _hidden.add("rules")
        _skip_our_files(rules)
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


def _skip_our_files(rules: Any) -> None:
    """Dynamo's list of skipped paths knows no exceptions, so this adds to the pattern that it makes
    from that list, now and whenever it makes it again. All patches rely on that, so it goes through
    no patch's Target, and is never undone."""
    stock = rules._recompile_re

    def recompile_re() -> None:
        stock()
        rules.SKIP_DIRS_RE = re.compile(f"{_FILES}|{rules.SKIP_DIRS_RE.pattern}")

    rules._recompile_re = recompile_re
    recompile_re()


def _skipper(api: Any) -> Callable[[object], object]:
    if not hasattr(api, "set_code_exec_strategy"):
        return getattr(api, "skip_code", id)
    strategy = api._FrameExecStrategy(api._FrameAction.SKIP, api._FrameAction.DEFAULT)
    return lambda code: api.set_code_exec_strategy(code, strategy)
