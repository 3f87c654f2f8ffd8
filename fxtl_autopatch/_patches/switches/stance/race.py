"""The race that `fxtl-autopatch check` runs for stance."""

import torch

from fxtl_autopatch._races.harness import Counting, Gate, during, expect, need, scenario
from fxtl_autopatch._races.work import X, warm


def runs_eagerly() -> bool:
    counting = Counting()
    torch.compile(lambda t: t + 1, backend=counting)(X)
    return not counting.runs


@scenario("stance", "ran eagerly")
def warm_call_during_force_eager() -> None:
    gate, set_stance = Gate(), need(torch.compiler, "set_stance")

    def hold() -> bool:
        with set_stance("force_eager"):
            gate.stop()
            return runs_eagerly()

    expect(during(gate, hold, warm())[0], "the stance did not hold in its own thread")
