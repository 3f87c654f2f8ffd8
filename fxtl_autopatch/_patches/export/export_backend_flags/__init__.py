"""oneDNN and cuDNN stay off after two exports have overlapped, for each turns them off and restores
what it found.

Now the last to end turns them on.
"""

from fxtl_autopatch._kernel_choices.steps import as_a_choice
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target

PATCH = Patch("oneDNN and cuDNN staying off after exports overlap", needs=("backend_flags",))


@PATCH.step("torch.export._trace")
def export(target: Target) -> None:
    as_a_choice(target, "_ignore_backend_decomps", by_user=False)
