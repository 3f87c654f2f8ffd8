"""A branch that TorchScript's `fork` runs in one of C++'s threads would lose its caller's seed.

Nothing that such a thread carries says who has called. So scripts that fork take turns, and a
thread that Python has not started works for the one whose turn it is.
"""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from .._state.locks import Lock
from .._state.slots import copy_for_helper
from .._state.threads import Values, helper_lookups, local

_turns = Lock()
_callers: list[Values] = []  # of the scripts that are running and fork, the innermost last
_forks: "weakref.WeakKeyDictionary[Any, bool]" = weakref.WeakKeyDictionary()
_wrapped: set[type] = set()


def _values_of_branch(thread: threading.Thread | None) -> Values | None:
    if thread is None and _callers and torch._C._current_graph_task_id() == -1:  # not autograd's
        return next(iter(_callers[-1:]), None)
    return None


def _has_a_fork(script: Any) -> bool:
    try:
        return script.inlined_graph.findNode("prim::fork") is not None
    except RuntimeError:  # a method of a C++ class has no graph
        return False


def _followed(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def call(script: Any, /, *args: Any, **kwargs: Any) -> Any:
        if script not in _forks:
            _forks[script] = _has_a_fork(script)
        if not _forks[script]:
            return stock(script, *args, **kwargs)
        with _turns.mutex(), _turns.held():
            depth = len(_callers)
            try:
                _callers.append(copy_for_helper(local.values))
                return stock(script, *args, **kwargs)
            finally:
                del _callers[depth:]

    return call


def follow_branches() -> None:
    if _values_of_branch not in helper_lookups:
        helper_lookups.insert(0, _values_of_branch)  # a branch in a backward works for its script
    for kind in {torch._C.ScriptFunction, torch._C.ScriptMethod} - _wrapped:
        kind.__call__ = _followed(kind.__call__)
        _wrapped.add(kind)
