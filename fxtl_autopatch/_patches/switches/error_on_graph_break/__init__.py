"""One thread's `error_on_graph_break` makes the other threads' graph breaks errors.

Now it holds only for the thread that has entered it, and that thread's helpers.
"""

from fxtl_autopatch._patches.switches._block_classes import block_of_class
from fxtl_autopatch._rewrite.patch import Patch

PATCH = Patch("error_on_graph_break() applying to every thread")

graph_break_switch, graph_break_blocks = block_of_class(
    "_error_on_graph_break", "ErrorOnGraphBreakDecoratorContextManager", since=(2, 9)
)
PATCH.step("torch._dynamo.utils")(graph_break_switch)
PATCH.step("torch._dynamo.decorators")(graph_break_blocks)
