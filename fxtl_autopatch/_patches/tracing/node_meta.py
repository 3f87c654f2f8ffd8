"""The metadata that FX copies onto each new node: stack traces, annotations, autograd numbers.

Shared, it lands in other threads' graphs and makes their warm functions recompile, and an
Interpreter in one thread swaps it out from under a compile in another, which then crashes.
"""

import torch

from ..._rewrite.target import Target
from ..._state.slots import MutableSlot, Slot
from ..rows import per_thread


def apply(target: Target) -> None:
    target.isolate({"current_meta": MutableSlot(dict), "should_preserve_node_meta": Slot(False)})
    newer = {"_should_preserve_node_meta": (False, (2, 11)), "current_replay_node": (None, (2, 10))}
    per_thread(newer)(target)


def follow_alias(target: Target) -> None:
    """`from torch.fx.traceback import current_meta` took the importing thread's dict."""
    target.only_if_imports("current_meta")
    target.isolate({"current_meta": MutableSlot(lambda: torch.fx.traceback.current_meta, None)})
