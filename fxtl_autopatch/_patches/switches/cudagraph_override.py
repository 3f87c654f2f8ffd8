"""The switch behind `with torch._dynamo.override_cudagraphs(...)`.

Shared, it is built into whatever another thread compiles meanwhile, and it can stick.
"""

from ..._rewrite.target import Target
from ..._state.blocks import TemporarySwitch
from .user_blocks import make_blocks

_switch = TemporarySwitch()


def apply(target: Target) -> None:
    target.only_with("_cudagraph_override", since=(2, 14))
    target.isolate({"_cudagraph_override": _switch})


def blocks(target: Target) -> None:
    target.only_with("prev_cudagraph_override", since=(2, 14))
    make_blocks(target, "CudagraphOverrideContextManager", _switch)
