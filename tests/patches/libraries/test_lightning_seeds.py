"""The races of lightning_seeds, its checks for harm and its known limits."""

from functools import partial

import torch

from fxtl_autopatch._races.harness import Gate, Worker, during, expect
from fxtl_autopatch._races.libraries import library
from patches.scenarios import Scenarios

scenarios = Scenarios("lightning_seeds")


@scenarios.race("another trial's")
def helper_and_loader_follow_their_own_trial():
    seeds, data = (library(f"lightning_fabric.utilities.{name}") for name in ("seed", "data"))

    def reset():
        seeds.reset_seed()
        data._auto_add_worker_init_fn(loader := torch.utils.data.DataLoader([]), 0)
        return torch.initial_seed(), loader.worker_init_fn is not None

    def trial(seed):
        seeds.seed_everything(seed, workers=seed == 1, verbose=False)
        gate.stop()
        return Worker(reset).result()

    gate = Gate()
    found = during(gate, partial(trial, 1), partial(trial, 2))
    expect(found == ((1, True), (2, False)), "a helper took another trial's settings")
