"""Races between threads that seed and draw random numbers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .harness import Gate, Work, Worker, crossed, expect, scenario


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


@scenario("thread_seeds", "took the main thread's")
def unseeded_thread_beside_the_main_one() -> None:
    before = torch.get_rng_state()
    Worker(lambda: torch.rand(4)).result()
    expect(torch.equal(before, torch.get_rng_state()), "a thread took the main thread's numbers")
