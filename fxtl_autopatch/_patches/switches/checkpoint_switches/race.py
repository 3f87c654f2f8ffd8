"""The race that `fxtl-autopatch check` runs for checkpoint_switches."""

from typing import Any

from torch.utils import checkpoint

from fxtl_autopatch._races.harness import Gate, during, expect, scenario
from fxtl_autopatch._races.work import X


def _recomputes_in_full() -> bool:
    ends: list[None] = []

    def block(t: Any) -> Any:
        t = t.sin()
        ends.append(None)
        return t

    checkpoint.checkpoint(block, X.clone().requires_grad_(), use_reentrant=False).sum().backward()
    return len(ends) == 2


@scenario("checkpoint_switches", "changed a recomputation")
def early_stop_switch_stays_in_its_thread() -> None:
    gate = Gate()

    def hold() -> bool:
        with checkpoint.set_checkpoint_early_stop(False):
            gate.stop()
            return _recomputes_in_full()

    own, other = during(gate, hold, _recomputes_in_full)
    expect(own, "the switch did not hold in its own thread")
    expect(not other, "another thread's switch changed a recomputation")
