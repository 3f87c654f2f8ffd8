"""The races of parametrize_cache, its checks for harm and its known limits."""

from patches.scenarios import Scenarios
from patches.shared.blocks import add_scenarios_of_a_block

scenarios = Scenarios("parametrize_cache")


add_scenarios_of_a_block(scenarios)
