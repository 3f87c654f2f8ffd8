"""Stack traces, annotations and autograd numbers cross between threads. FX copies them from globals
onto each new node.

One thread's annotation then ends up on the nodes of another's graph, and makes warm functions
recompile. An Interpreter in one thread also replaces those globals in the middle of another's
compile, which crashes. Now each thread has its own stack trace and annotations for new nodes.
"""

import torch

from fxtl_autopatch._rewrite.common_steps import per_thread
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state.slots import MutableSlot, Slot

PATCH = Patch("annotations and stack traces landing in other graphs")


@PATCH.step("torch.fx.traceback")
def apply(target: Target) -> None:
    target.isolate({"current_meta": MutableSlot(dict), "should_preserve_node_meta": Slot(False)})
    newer = {"_should_preserve_node_meta": (False, (2, 11)), "current_replay_node": (None, (2, 10))}
    per_thread(newer)(target)


@PATCH.step("torch._higher_order_ops.flex_attention")
def follow_alias(target: Target) -> None:
    """`from torch.fx.traceback import current_meta` took the importing thread's dict."""
    target.only_if_imports("current_meta")
    target.isolate({"current_meta": MutableSlot(lambda: torch.fx.traceback.current_meta, None)})
