"""The race that `fxtl-autopatch check` runs for autocast_cache."""

from typing import Any

import torch

from fxtl_autopatch._races.harness import Gate, during, expect, scenario
from fxtl_autopatch._races.work import X


@scenario("autocast_cache", "cached cast")
def evaluation_beside_training_under_autocast() -> None:
    layer, gate = torch.nn.Linear(4, 4), Gate()

    def evaluate() -> None:
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
            layer(X)
            gate.stop()

    def train() -> Any:
        with torch.autocast("cpu", torch.bfloat16):
            return layer(X).requires_grad

    expect(during(gate, evaluate, train)[1], "no gradient, from another's cached cast")
