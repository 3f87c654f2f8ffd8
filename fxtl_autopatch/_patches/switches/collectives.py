"""The list in which `_coalescing_manager` gathers collectives, to run them together at its end.

Shared, another thread's `all_reduce` on that group joins the list and returns with nothing reduced.
"""

from ..._rewrite.edits import substitute
from ..._rewrite.target import Target
from ..._state.slots import MutableSlot

_lists = MutableSlot(dict, for_helper=lambda lists: lists)


def apply(target: Target) -> None:
    edit = substitute("self._pg_coalesce_state", by="_fxtl_lists.get()")
    target.edit_naming("_pg_coalesce_state", edit, lists=_lists)
