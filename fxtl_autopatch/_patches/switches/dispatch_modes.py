"""The flags that say "a TorchDispatchMode is active".

The modes themselves are per thread. The flags are not, and Dynamo marks a function that it meets
while they are set as one never to compile. Overlapping modes leave them set for good.
"""

from ..._rewrite.target import Target
from ..._state.slots import Slot

_SINCE = {
    "_is_in_torch_dispatch_mode": (2, 4),
    "_is_in_non_infra_torch_dispatch_mode": (2, 6),
    "_is_in_any_mode_without_ignore_compile_internals": (2, 9),
}


def apply(target: Target) -> None:
    target.isolate({name: Slot(False) for name in _SINCE}, since=_SINCE)
