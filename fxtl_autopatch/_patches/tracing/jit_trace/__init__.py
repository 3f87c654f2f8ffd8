"""Calls of `torch.jit.trace` that overlap lose their submodules, whose names they learn from one
map.

Now each thread has its own map of submodules.
"""

from fxtl_autopatch._rewrite.common_steps import per_thread
from fxtl_autopatch._rewrite.patch import Patch

PATCH = Patch("overlapping jit traces losing their submodules")

PATCH.step("torch.jit._trace")(per_thread({"_trace_module_map": (None, (2, 4))}))
