"""Inductor's compile_fx, called directly from several threads.

Under torch.compile it runs inside Dynamo's lock, and it relies on that: its pattern matchers keep
the state of a match on themselves. There is no end to such state, so direct calls queue too.
"""

from .._edits import wrap_body
from .._target import Target
from ._compile_lock import LOCKED, compile_lock


def apply(target: Target) -> None:
    target.edit("compile_fx", wrap_body(LOCKED), compile_lock=compile_lock)
