"""torch.get_rng_state(), which every checkpoint and compile calls, can deadlock the process.

Generator.get_state() makes its tensor while it holds the generator's lock. Before Python 3.12 that
can start a garbage collection, which may give up the GIL. A thread that then saves, restores or
seeds the generator waits for the lock with the GIL in hand, and neither ever goes on.

So read a clone, whose lock nobody else can want. Cloning takes the lock too, but a Generator is not
tracked by the collector, so making one starts no collection.
"""

import sys

from ..._errors import NotNeeded
from ..._rewrite.edits import substitute
from ..._rewrite.target import Target


def apply(target: Target) -> None:
    if sys.version_info >= (3, 12):
        raise NotNeeded("this Python collects garbage only between instructions")
    edit = substitute("default_generator.get_state", by="HERE.__self__.clone_state().get_state")
    target.edit("get_rng_state", edit)
