"""One thread's TorchDispatchMode turns compiling off for the others.

A mode sets process-wide flags, and Dynamo never compiles a function that it meets while they are
set. Now each thread has its own flags for the modes that it is in.
"""

from fxtl_autopatch._rewrite.common_steps import per_thread
from fxtl_autopatch._rewrite.patch import Patch

PATCH = Patch("one thread's dispatch mode turning compiles off")

PATCH.step("torch.utils._python_dispatch")(
    per_thread(
        {
            "_is_in_torch_dispatch_mode": (False, (2, 4)),
            "_is_in_non_infra_torch_dispatch_mode": (False, (2, 6)),
            "_is_in_any_mode_without_ignore_compile_internals": (False, (2, 9)),
        }
    )
)
