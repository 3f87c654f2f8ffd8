"""Inductor, entered by several threads: through compile_fx, or for a first backward.

Its pattern matchers keep the state of a match on themselves, and there is no end to such state. So
threads queue. The queue is not Dynamo's, since a backend may hand Inductor's work to a helper.
"""

from ..._rewrite.edits import within
from ..._rewrite.target import Target
from ..._torch.compile_locks import Queue

_queue = Queue()


def apply(target: Target) -> None:
    for function in ("compile_fx", "compile_fx_inner"):  # a backward graph enters by the second
        target.edit(function, within("_fxtl_turn()"), turn=_queue.turn)
    target.count(_queue)
