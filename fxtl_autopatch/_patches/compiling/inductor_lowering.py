"""Inductor, entered by several threads: through compile_fx, or for a first backward.

Its pattern matchers keep the state of a match on themselves, and there is no end to such state. So
threads take turns. The lock is not Dynamo's, so a first backward need not wait for a trace.
"""

from ..._rewrite.edits import locked
from ..._rewrite.target import Target
from ..._state.locks import Lock

_lock = Lock()


def apply(target: Target) -> None:
    for function in ("compile_fx", "compile_fx_inner"):  # a backward graph enters by the second
        target.edit(function, locked("_fxtl_inductor"), inductor=_lock)
    target.count(_lock)
