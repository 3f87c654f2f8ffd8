"""The race that `fxtl-autopatch check` runs for error_on_graph_break."""

from typing import Any

import torch

from fxtl_autopatch._races.harness import Gate, during, need, scenario
from fxtl_autopatch._races.work import X, inside


def two_graphs(t: Any) -> Any:
    t = t.sin()
    torch._dynamo.graph_break()
    return t.cos()


@scenario("error_on_graph_break", "Unsupported: Call to `torch._dynamo.graph_break")
def graph_break_during_error_on_graph_break() -> None:
    gate, switch = Gate(), need(torch._dynamo, "error_on_graph_break")
    compiled = torch.compile(two_graphs, backend="eager")
    during(gate, inside(lambda: switch(True))(gate), lambda: compiled(X))
