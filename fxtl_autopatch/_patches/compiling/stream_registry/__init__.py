"""A compiled graph runs on another thread's CUDA stream, for all graphs find their streams and
events through one table.

Each call refills it before the graph runs, and each compile empties it. If another thread does
either in between, the graph gets that thread's stream, or raises "Index not registered". Now each
thread has its own table of streams and events.
"""

import sys

from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state.slots import MutableSlot

PATCH = Patch("compiled code picking up another thread's streams")

_TABLE = "index_to_external_object_weakref"


@PATCH.step("torch._dynamo.graph_bytecode_inputs", since=(2, 10))
def apply(target: Target) -> None:
    target.isolate({_TABLE: MutableSlot(type(target.get(_TABLE))), "keep_alive": MutableSlot(list)})


@PATCH.step("torch._functorch._aot_autograd.runtime_wrappers")
def follow_alias(target: Target) -> None:
    """`from ... import` took the importing thread's table."""
    target.only_if_imports(_TABLE)
    origin = sys.modules.get("torch._dynamo.graph_bytecode_inputs")
    target.isolate({_TABLE: MutableSlot(lambda: getattr(origin, _TABLE), for_helper=None)})
