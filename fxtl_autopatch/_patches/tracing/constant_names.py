"""The counters from which a trace names its constants, which all tracers share.

Beside another trace, a graph's `state_dict` gets other keys than it has alone.
"""

from collections import defaultdict

from ..._rewrite.edits import substitute
from ..._rewrite.target import Target
from ..._state.slots import MutableSlot

_counters = MutableSlot(lambda: defaultdict(int), for_helper=lambda counters: counters)


def apply(target: Target) -> None:
    edit = substitute("self._qualname_counter", by="_fxtl_counters.get()")
    target.edit("Tracer.get_fresh_qualname", edit, counters=_counters)
