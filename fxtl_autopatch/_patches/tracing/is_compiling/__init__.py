"""Eager threads believe that they are being compiled, and libraries branch on that.

Optimizers take their tracing paths on real tensors, and transformers collects hidden states in a
store that all requests share. Now `torch.compiler.is_compiling()` and `is_exporting()` answer for
the calling thread.
"""

from fxtl_autopatch._rewrite.common_steps import per_thread
from fxtl_autopatch._rewrite.patch import FOR_ISOLATION, Patch

PATCH = Patch("eager code believing that it is being compiled", needs=(*FOR_ISOLATION, "fx_flag"))

PATCH.step("torch.compiler")(
    per_thread(
        {
            "_is_compiling_flag": (False, (2, 4)),
            "_is_exporting_flag": (False, (2, 8)),
            "_is_non_strict_tracing_flag": (False, (2, 12)),
        },
        fixed_by="_session_flags",
        quick_in=("is_compiling", "is_exporting"),
    )
)
