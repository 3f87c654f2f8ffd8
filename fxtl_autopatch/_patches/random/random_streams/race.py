"""The race that `fxtl-autopatch check` runs for random_streams."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fxtl_autopatch._races.harness import Gate, Work, crossed, expect, scenario


@scenario("random_streams", "seed was lost")
def seeded_draws_beside_another_thread() -> None:
    def drawing(seed: int) -> Callable[[Gate], Work]:
        def draw(gate: Gate) -> Any:
            torch.manual_seed(seed)
            gate.stop()
            return torch.rand(4).tolist()

        return lambda gate: partial(draw, gate)

    alone = tuple(drawing(seed)(Gate())() for seed in (1, 2))
    expect(crossed(drawing(1), drawing(2)) == alone, "a thread's seed was lost")
