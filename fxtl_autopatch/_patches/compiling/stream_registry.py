"""The table through which a compiled graph finds its streams and events.

Each call refills it before the graph runs, and each compile empties it. Shared, a graph gets
another thread's stream, or "Index not registered".
"""

import sys

from ..._rewrite.target import Target
from ..._state.slots import MutableSlot

_TABLE = "index_to_external_object_weakref"


def apply(target: Target) -> None:
    target.isolate({_TABLE: MutableSlot(type(target.get(_TABLE))), "keep_alive": MutableSlot(list)})


def follow_alias(target: Target) -> None:
    """`from ... import` took the importing thread's table."""
    target.only_if_imports(_TABLE)
    origin = sys.modules.get("torch._dynamo.graph_bytecode_inputs")
    target.isolate({_TABLE: MutableSlot(lambda: getattr(origin, _TABLE), for_helper=None)})
