"""One thread's `override_cudagraphs` is built into the other threads' graphs.

Now it holds only for the thread that has entered it, and that thread's helpers.
"""

from fxtl_autopatch._patches.switches._block_classes import block_of_class
from fxtl_autopatch._rewrite.patch import Patch

PATCH = Patch("override_cudagraphs() applying to every thread")

cudagraph_switch, cudagraph_blocks = block_of_class(
    "_cudagraph_override", "CudagraphOverrideContextManager", since=(2, 14)
)
PATCH.step("torch._dynamo.utils")(cudagraph_switch)
PATCH.step("torch._dynamo.decorators")(cudagraph_blocks)
