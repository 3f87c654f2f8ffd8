"""A load writes to its checkpoint because another thread is inside `with
torch.serialization.set_default_mmap_options(...)`.

That block's MAP_SHARED reaches another thread's `torch.load(mmap=True)`, whose updates then
overwrite its checkpoint on disk. Now the `with` statement holds only for its own thread and that
thread's helpers. A plain call stays process-wide.
"""

import importlib

from fxtl_autopatch._compiler.config_options import switches
from fxtl_autopatch._context_managers.calls_or_blocks import make_call_or_block
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state.blocks import Switch

PATCH = Patch("a load writing to its file for another thread's block")

_MANAGER = "set_default_mmap_options"


def _option() -> Switch:
    config = importlib.import_module("torch.utils.serialization.config")
    return switches(config, ["load.mmap_flags"])[0]


@PATCH.step("torch.serialization")
def apply(target: Target) -> None:
    target.unless_fixed(target.version >= (2, 12))
    target.only_with(f"class {_MANAGER}", since=(2, 6))
    if target.has("_default_mmap_options"):
        target.isolate({"_default_mmap_options": (switch := Switch())})
        make_call_or_block(target, _MANAGER, lambda: switch)
    else:
        make_call_or_block(target, _MANAGER, _option)
