"""The races of dispatch_modes, its checks for harm and its known limits."""

from torch.utils.flop_counter import FlopCounterMode

from fxtl_autopatch._patches.switches.stance.race import runs_eagerly
from fxtl_autopatch._races.harness import Gate, during, expect
from fxtl_autopatch._races.work import inside
from patches.scenarios import Scenarios

scenarios = Scenarios("dispatch_modes")


@scenarios.race("ran eagerly")
def first_call_during_dispatch_mode() -> None:
    gate = Gate()
    eager = during(gate, inside(lambda: FlopCounterMode(display=False))(gate), runs_eagerly)[1]
    expect(not eager, "a first call silently ran eagerly")
