"""The race that `fxtl-autopatch check` runs for graph_modules."""

from typing import Any

import torch
from torch import nn

from fxtl_autopatch._races import work
from fxtl_autopatch._races.harness import Counting, Gate, during, expect, scenario
from fxtl_autopatch._races.work import X


@scenario("graph_modules", "lazy GraphModule")
def graph_module_built_during_compile() -> None:
    gate, counting = Gate(), Counting()
    graph = torch.fx.symbolic_trace(lambda x: x.sin()).graph

    def build() -> tuple[Any, Any]:
        return torch.fx.GraphModule(nn.Module(), graph), torch.fx.symbolic_trace(nn.ReLU())

    built, traced = during(gate, work.backend(gate), build)[1]
    expect("Lazy" not in str(type(traced).__mro__), "symbolic_trace made a lazy GraphModule")
    torch.compile(built, backend=counting)(X)
    expect(counting.runs, "the GraphModule silently stays eager under torch.compile")
