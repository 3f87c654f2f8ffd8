"""Blocks of `sdpa_kernel` that overlap restore each other's choice, and leave it in place for good.

Its switches are process-wide in C++. Now the newest block holds for all threads, and the last to
end restores. `_kernel_choices/choices.py` has the mechanism.
"""

from fxtl_autopatch._kernel_choices.steps import THROUGH_BINDINGS, as_a_choice
from fxtl_autopatch._rewrite.edits import substitute
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target

PATCH = Patch("overlapping sdpa_kernel() blocks sticking", needs=())


@PATCH.step("torch.nn.attention")
def attention(target: Target) -> None:
    as_a_choice(target, "sdpa_kernel")
    if target.has_feature("_cur_sdpa_kernel_backends", since=(2, 6)):
        for function in ("_cur_sdpa_kernel_backends", "_sdpa_kernel"):
            target.edit(function, THROUGH_BINDINGS)
    else:
        setters = [f"enable_{name}_sdp" for name in ("cudnn", "flash", "mem_efficient", "math")]
        edits = [substitute(setter, by=f"_fxtl_bindings.{setter}") for setter in setters]
        target.edit("sdpa_kernel", *edits)
