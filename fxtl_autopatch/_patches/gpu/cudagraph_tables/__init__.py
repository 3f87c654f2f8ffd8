"""`mode="reduce-overhead"` fails in a worker, for the tables of CUDA graph trees are made only for
the thread that imports their module.

In any other thread, `mode="reduce-overhead"` fails an assertion. Now a thread makes its own tables
when it first needs them, and autograd's threads use their caller's.
"""

import threading
from collections import defaultdict
from typing import Any

from fxtl_autopatch._rewrite.edits import surround
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state.slots import MutableSlot

PATCH = Patch("reduce-overhead failing in any thread but one")

_ON_DEMAND = """
if not torch._C._is_key_in_tls(attr_name):
    return _fxtl_tables.get()[attr_name]
"""


def _new_tables() -> dict[str, Any]:
    return {"tree_manager_containers": {}, "tree_manager_locks": defaultdict(threading.Lock)}


@PATCH.step("torch._inductor.cudagraph_trees")
def apply(target: Target) -> None:
    target.unless_fixed("_initialize_tls")
    for name in _new_tables():
        target.has_feature(name, since=(2, 4))
    edit = surround("assert torch._C._is_key_in_tls(attr_name)", by=_ON_DEMAND)
    target.edit("get_obj", edit, tables=MutableSlot(_new_tables))
