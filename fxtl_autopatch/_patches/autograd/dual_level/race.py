"""The race that `fxtl-autopatch check` runs for dual_level."""

import torch

from fxtl_autopatch._races.harness import Gate, Work, crossed, expect, same, scenario
from fxtl_autopatch._races.work import X, pausing


@scenario("dual_level", "tangent|level")
def overlapping_jvps() -> None:
    def tangent(gate: Gate) -> Work:
        return lambda: torch.func.jvp(pausing(gate), (X,), (X,))[1]

    expect(all(same(t, X.cos()) for t in crossed(tangent, tangent)), "a tangent was lost")
