"""`with torch.serialization.set_default_mmap_options(...)`.

Shared, MAP_SHARED reaches another thread's `torch.load(mmap=True)`, whose updates then overwrite
its checkpoint on disk. Now the `with` statement is a block. A plain call stays process-wide.
"""

import importlib

from ..._errors import NotNeeded
from ..._rewrite.target import Target
from ..._state.blocks import Switch
from ..._torch.config_options import switches
from ..switches.calls_or_blocks import make_call_or_block

_MANAGER = "set_default_mmap_options"


def _option() -> Switch:
    config = importlib.import_module("torch.utils.serialization.config")
    return switches(config, ["load.mmap_flags"])[0]


def apply(target: Target) -> None:
    if target.version >= (2, 12):
        raise NotNeeded("PyTorch keeps this per thread itself")
    target.only_with(f"class {_MANAGER}", since=(2, 6))
    if target.has("_default_mmap_options"):
        target.isolate({"_default_mmap_options": (switch := Switch())})
        make_call_or_block(target, _MANAGER, lambda: switch)
    else:
        make_call_or_block(target, _MANAGER, _option)
