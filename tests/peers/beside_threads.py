"""A pytest plugin that runs another project's tests beside a second thread.

That thread never touches torch, unless PEERS_BUSY is set. Then it has used torch, so every patch is
awake. Either way nothing races with a test.
"""

import os

import torch
from patches.neighbours import Exporter, use_torch

from fxtl_autopatch._races.harness import Worker

torch.manual_seed(0)
Exporter(use_torch if os.environ.get("PEERS_BUSY") else int)
Worker(lambda: torch.manual_seed(1)).result()

# PyTorch's tests of FX load a C++ library that conda-forge does not ship.
_load_library = torch.ops.load_library
torch.ops.load_library = lambda path: None if "torchbind_test" in path else _load_library(path)
