"""The switch behind `with torch._dynamo.override_cudagraphs(...)`.

Shared, it is built into whatever another thread compiles meanwhile, and it can stick.
"""

from .._target import Target
from .._threads import Slot


def apply(target: Target) -> None:
    target.only_with("_cudagraph_override")
    target.isolate({"_cudagraph_override": Slot(None)})
