"""The race that `fxtl-autopatch check` runs for random_state."""

from collections.abc import Callable

import torch

from fxtl_autopatch._races import work
from fxtl_autopatch._races.harness import Gate, Work, during, expect, scenario


def draws_do_not_repeat(draw: Work, holder: Callable[[Gate], Work]) -> None:
    gate = Gate()
    first = during(gate, holder(gate), draw)[1]
    expect(first != draw(), "the same numbers were drawn twice")


@scenario("random_state", "drawn twice")
def torch_draws_during_backend() -> None:
    draws_do_not_repeat(lambda: torch.rand(4).tolist(), work.backend)
