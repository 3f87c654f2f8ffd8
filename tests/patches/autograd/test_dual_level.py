"""The races of dual_level, its checks for harm and its known limits."""

import torch

from fxtl_autopatch._races.harness import crossed
from fxtl_autopatch._races.work import inside
from patches.scenarios import Scenarios

scenarios = Scenarios("dual_level")


@scenarios.limit("Nested forward mode AD")
def overlapping_dual_levels():
    level = inside(torch.autograd.forward_ad.dual_level)
    crossed(level, level)
