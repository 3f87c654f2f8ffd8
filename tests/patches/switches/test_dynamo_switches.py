"""The races of dynamo_switches, its checks for harm and its known limits."""

from fxtl_autopatch._patches.switches.error_on_graph_break.race import two_graphs
from fxtl_autopatch._races import work
from fxtl_autopatch._races.harness import Gate, during
from fxtl_autopatch._races.work import warm
from patches.scenarios import Scenarios

scenarios = Scenarios("dynamo_switches")


@scenarios.race("ran eagerly")
def graph_break_during_fullgraph_call():
    gate = Gate()
    during(gate, work.running(gate, fullgraph=True), warm(two_graphs))
