"""The races of checkpoint_switches, its checks for harm and its known limits."""

from torch.utils import checkpoint

from fxtl_autopatch._races.harness import crossed, expect
from fxtl_autopatch._races.work import inside
from patches.scenarios import Scenarios
from patches.shared.blocks import add_scenarios_of_a_block

scenarios = Scenarios("checkpoint_switches")


@scenarios.race("stayed on")
def overlapping_checkpoint_debugging() -> None:
    debugging = inside(lambda: checkpoint.set_checkpoint_debug_enabled(True))
    crossed(debugging, debugging)
    expect(checkpoint._checkpoint_debug_enabled is None, "debugging stayed on")


add_scenarios_of_a_block(scenarios)
