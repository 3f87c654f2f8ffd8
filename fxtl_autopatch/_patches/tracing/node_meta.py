"""The metadata that FX copies onto each new node: stack traces, annotations, autograd numbers.

Shared, it lands in other threads' graphs and makes their warm functions recompile, and an
Interpreter in one thread swaps it out from under a compile in another, which then crashes.
"""

import torch

from ..._rewrite.target import Target
from ..._state.slots import MutableSlot, Slot


def apply(target: Target) -> None:
    target.isolate(
        {
            "current_meta": MutableSlot(dict),
            "should_preserve_node_meta": Slot(False),
            "_should_preserve_node_meta": Slot(False),
            "current_replay_node": Slot(None),
        },
        since={"_should_preserve_node_meta": (2, 11), "current_replay_node": (2, 10)},
    )


def follow_alias(target: Target) -> None:
    """`from torch.fx.traceback import current_meta` took the importing thread's dict."""
    target.only_if_imports("current_meta")
    target.isolate({"current_meta": MutableSlot(lambda: torch.fx.traceback.current_meta, None)})
