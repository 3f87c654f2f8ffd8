"""The keys of a traced graph's `state_dict` depend on another thread's trace, for all traces name
their constants from one set of counters.

Now each thread numbers the constants of its own graphs.
"""

from collections import defaultdict

from fxtl_autopatch._rewrite.common_steps import own_attribute
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._state.slots import MutableSlot

PATCH = Patch("a graph's keys depending on another thread's trace", needs=())

PATCH.step("torch.fx._symbolic_trace")(
    own_attribute(
        "_qualname_counter", MutableSlot(lambda: defaultdict(int), for_helper=lambda same: same)
    )
)
