"""The flags that say "a TorchDispatchMode is active".

The modes themselves are per thread. The flags are not, and Dynamo marks a function that it meets
while they are set as one never to compile. Overlapping modes leave them set for good.
"""

from .._target import Target
from .._threads import Slot


def apply(target: Target) -> None:
    target.only_with("is_in_torch_dispatch_mode")
    target.isolate(
        {"_is_in_torch_dispatch_mode": Slot(False)},
        if_present={
            "_is_in_non_infra_torch_dispatch_mode": Slot(False),
            "_is_in_any_mode_without_ignore_compile_internals": Slot(False),
        },
    )
