"""The races of error_on_graph_break, its checks for harm and its known limits."""

from patches.scenarios import Scenarios
from patches.shared.blocks import add_scenarios_of_a_block

scenarios = Scenarios("error_on_graph_break")


add_scenarios_of_a_block(scenarios)
