"""An `all_reduce` returns with nothing reduced, because it has joined another thread's coalesced
batch.

While a group is listed as coalescing, any thread's collective on it is put off. Now each thread has
its own list of the groups that are coalescing.
"""

from fxtl_autopatch._rewrite.common_steps import own_attribute
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._state.slots import MutableSlot

PATCH = Patch("a collective being put off by another thread's batch", needs=("autograd_threads",))

PATCH.step("torch.distributed.distributed_c10d")(
    own_attribute("_pg_coalesce_state", MutableSlot(dict, for_helper=lambda same: same))
)
