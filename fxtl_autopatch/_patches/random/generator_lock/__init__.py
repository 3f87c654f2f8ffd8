"""torch.get_rng_state(), which every checkpoint and compile calls, can deadlock the process.

Generator.get_state() makes its tensor while it holds the generator's lock. Before Python 3.12 that
can start a garbage collection, which may give up the GIL. A thread that then saves, restores or
seeds the generator waits for the lock with the GIL in hand, and neither ever goes on.

Now it reads a clone of the generator, whose lock no other thread can want. Cloning takes the lock
too, but a Generator is not tracked by the collector, so making one starts no collection.
"""

import sys

from fxtl_autopatch._errors import NotNeeded
from fxtl_autopatch._rewrite.edits import substitute
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target

PATCH = Patch("checkpoints and compiles deadlocking on the generator", needs=())


def _unless_python_is_safe() -> None:
    if sys.version_info >= (3, 12):
        raise NotNeeded("this Python collects garbage only between instructions")


@PATCH.step("torch.random")
def cpu(target: Target) -> None:
    _unless_python_is_safe()
    edit = substitute("default_generator.get_state", by="HERE.__self__.clone_state().get_state")
    target.edit("get_rng_state", edit)


@PATCH.step("torch.cuda.random")
@PATCH.step("torch.accelerator.random", since=(2, 14))
def gpus(target: Target) -> None:
    """A GPU's generator cannot be cloned during a capture."""
    _unless_python_is_safe()
    target.only_with_cuda()
    clone = "default_generator.clone_state().get_state"
    reader = f"HERE if torch.cuda.is_current_stream_capturing() else {clone}"
    target.edit("get_rng_state", substitute("default_generator.get_state", by=reader))
