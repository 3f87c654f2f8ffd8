"""A compile goes wrong beside another thread's DistributedDataParallel, for one marker says that a
DDP forward is running.

Dynamo then cuts an unrelated model into graphs along that DDP's buckets. Now a compile sees only a
DDP forward of its own thread.
"""

from typing import Any

from fxtl_autopatch._rewrite.edits import substitute
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state.namespaces import ClassAttribute
from fxtl_autopatch._state.slots import Slot

PATCH = Patch("another thread's DDP cutting a graph into buckets")

_active = Slot(None)


class _Marker:
    """Takes the place of the class, in the code that sets the class's attribute."""

    _active_ddp_module: Any = property(lambda _: _active.get(), lambda _, ddp: _active.set(ddp))


@PATCH.step("torch.nn.parallel.distributed")
def apply(target: Target) -> None:
    target.provide(marker=_Marker())
    own = substitute("DistributedDataParallel", by="_fxtl_marker")
    target.edit("DistributedDataParallel._inside_ddp_forward", own)
    # The composable `replicate` sets the class's attribute, from code that Dynamo traces.
    either = substitute("cls._active_ddp_module", by="_fxtl_marker._active_ddp_module or HERE")
    target.edit("DistributedDataParallel._get_active_ddp_module", either)
    own_marker = ClassAttribute(lambda _: _active.get())
    target.replace("DistributedDataParallel._active_ddp_module", lambda _: own_marker)
