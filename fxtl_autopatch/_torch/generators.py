"""Torch's random generators."""

from collections.abc import Callable
from typing import Any

import torch

_C = torch._C

# Whether the thread_seeds patch has given each thread a CPU generator of its own.
per_thread = False


def cpu_state() -> Any:
    """The shared CPU generator's state. The generator_lock patch says why it is from a clone."""
    return _C.default_generator.clone_state().get_state()


def moved(read_state: Callable[[], Any], since: Any) -> bool:
    """Whether a generator has left that state. No mode or transform sees the comparison."""
    with _C.DisableTorchFunction(), _C._DisableTorchDispatch(), _C._DisableFuncTorch():
        return not torch.equal(read_state(), since)
