"""`torch.library.get_ctx()` gives a fake kernel the context of another thread's trace.

The kernel then makes its sizes in the wrong shape environment. Now `get_ctx()` gives the context of
the calling thread's trace.
"""

from fxtl_autopatch._rewrite.common_steps import per_thread
from fxtl_autopatch._rewrite.patch import Patch

PATCH = Patch("get_ctx() returning another thread's context")

fake_kernel_context = per_thread({"global_ctx_getter": ("get_none", (2, 4))})
PATCH.step("torch._library.fake_impl", since=(2, 6))(fake_kernel_context)
PATCH.step("torch._library.abstract_impl", gone=(2, 5))(fake_kernel_context)
