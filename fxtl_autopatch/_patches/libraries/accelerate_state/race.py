"""The race that `fxtl-autopatch check` runs for accelerate_state."""

from typing import Any

from fxtl_autopatch._races.harness import Gate, Work, crossed, expect, scenario
from fxtl_autopatch._races.libraries import library


@scenario("accelerate_state", "another's count")
def accelerators_keep_their_accumulation() -> None:
    accelerator = library("accelerate").Accelerator

    def accumulating(steps: int, gate: Gate) -> Work:
        def work() -> Any:
            made = accelerator(cpu=True, gradient_accumulation_steps=steps)
            gate.stop()
            return made.gradient_accumulation_steps

        return work

    counts = crossed(lambda gate: accumulating(2, gate), lambda gate: accumulating(3, gate))
    expect(counts == (2, 3), "a trainer accumulates for another's count of steps")
