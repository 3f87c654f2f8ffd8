"""The race that `fxtl-autopatch check` runs for thread_seeds."""

import torch

from fxtl_autopatch._races.harness import Worker, expect, scenario


@scenario("thread_seeds", "took the main thread's")
def unseeded_thread_beside_the_main_one() -> None:
    before = torch.get_rng_state()
    Worker(lambda: torch.rand(4)).result()
    expect(torch.equal(before, torch.get_rng_state()), "a thread took the main thread's numbers")
