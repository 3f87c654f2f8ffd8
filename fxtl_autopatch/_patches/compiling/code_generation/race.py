"""The race that `fxtl-autopatch check` runs for code_generation."""

from typing import Any

import torch
from torch.fx._lazy_graph_module import _LazyGraphModule

from fxtl_autopatch._races.harness import Gate, Work, crossed, expect, same, scenario
from fxtl_autopatch._races.work import X


@scenario("code_generation", "code is wrong")
def first_runs_of_one_graph_overlap() -> None:
    gates: list[Gate] = []

    class Pausing(float):
        def __repr__(self) -> str:
            for gate in gates[-1:]:
                gate.stop()
            return "1.0"

    graph = torch.fx.Graph()
    added = graph.call_function(torch.add, (x := graph.placeholder("x"), Pausing(1)))
    tripled = graph.call_function(torch.mul, (x, 3))
    tripled.name = added.name  # as happens by chance when two threads fill one table of names
    graph.output(graph.call_function(torch.sub, (added, tripled)))
    module = _LazyGraphModule({}, graph)

    def first_run(gate: Gate) -> Work:
        def run() -> Any:
            gates.append(gate)
            return module(X)

        return run

    results = [*crossed(first_run, first_run), module(X)]
    expect(all(same(result, 1 - 2 * X) for result in results), "the graph's code is wrong")
