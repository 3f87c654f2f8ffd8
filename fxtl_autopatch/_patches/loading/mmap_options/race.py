"""The race that `fxtl-autopatch check` runs for mmap_options."""

import mmap
import os
import tempfile

import torch

from fxtl_autopatch._races.harness import Gate, during, expect, need, scenario
from fxtl_autopatch._races.work import inside


@scenario("mmap_options", "overwritten")
def load_beside_anothers_mmap_options() -> None:
    options = torch.serialization.set_default_mmap_options
    need(options, "__enter__")
    gate = Gate()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        torch.save(torch.ones(4), path := os.path.join(folder, "checkpoint.pt"))
        sharing = inside(lambda: options(mmap.MAP_SHARED))
        during(gate, sharing(gate), lambda: torch.load(path, mmap=True).zero_())
        expect(torch.load(path).all(), "a checkpoint was overwritten on disk")
