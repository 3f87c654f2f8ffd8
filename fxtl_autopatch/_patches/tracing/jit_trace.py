"""The map from which torch.jit.trace learns the names of a model's submodules.

Shared, overlapping traces lose their submodules' scopes, or crash, and the map is left set.
"""

from ..._rewrite.target import Target
from ..._state.slots import Slot


def apply(target: Target) -> None:
    target.isolate({"_trace_module_map": Slot(None)})
