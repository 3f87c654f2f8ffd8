"""The race that `fxtl-autopatch check` runs for module_trackers."""

from fxtl_autopatch._races.harness import Gate, during, expect, scenario
from fxtl_autopatch._races.work import Net, X, inside


@scenario("module_trackers", "another's module")
def flops_counted_beside_another_model() -> None:
    from torch.utils.flop_counter import FlopCounterMode

    gate, counter, net = Gate(), FlopCounterMode(display=False), Net()
    during(gate, inside(lambda: counter)(gate), lambda: net(X))
    expect(not counter.mod_tracker._known_modules, "a tracker followed another's module")
