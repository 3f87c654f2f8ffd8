"""The race that `fxtl-autopatch check` runs for lightning_seeds."""

import torch

from fxtl_autopatch._races.harness import Gate, during, expect, scenario
from fxtl_autopatch._races.libraries import library


@scenario("lightning_seeds", "another trial's seed")
def seed_reset_beside_another_trial() -> None:
    seeds, gate = library("lightning.fabric.utilities.seed"), Gate()

    def trial(seed: int) -> int:
        seeds.seed_everything(seed, verbose=False)
        gate.stop()
        seeds.reset_seed()
        return int(torch.initial_seed())

    found = during(gate, lambda: trial(1), lambda: trial(2))
    expect(found == (1, 2), "reset_seed() took another trial's seed")
