"""The race that `fxtl-autopatch check` runs for isolated_draws."""

import random

from fxtl_autopatch._races.harness import Gate, during, expect, scenario
from fxtl_autopatch._races.libraries import library
from fxtl_autopatch._races.work import inside


@scenario("isolated_draws", "drawn twice")
def draws_beside_isolate_rng() -> None:
    numpy, gate = library("numpy"), Gate()

    def draw() -> set[float]:
        return {random.random(), numpy.random.rand()}

    isolated = inside(library("lightning.pytorch.utilities.seed").isolate_rng)
    expect(during(gate, isolated(gate), draw)[1].isdisjoint(draw()), "a number was drawn twice")
