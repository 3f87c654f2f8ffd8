"""The metadata that FX copies onto each new node: stack traces, annotations, autograd numbers.

Shared, it lands in other threads' graphs and makes their warm functions recompile, and an
Interpreter in one thread swaps it out from under a compile in another, which then crashes.
"""

import torch

from .._target import Target
from .._threads import Fresh, Slot


def apply(target: Target) -> None:
    target.isolate(
        {"current_meta": Fresh(dict), "should_preserve_node_meta": Slot(False)},
        if_present={"_should_preserve_node_meta": Slot(False), "current_replay_node": Slot(None)},
    )


def follow_alias(target: Target) -> None:
    """`from torch.fx.traceback import current_meta` took the importing thread's dict."""
    target.isolate({}, if_present={"current_meta": Fresh(lambda: torch.fx.traceback.current_meta)})
