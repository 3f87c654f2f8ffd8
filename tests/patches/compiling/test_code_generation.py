"""The races of code_generation, its checks for harm and its known limits."""

import torch
from torch.fx._lazy_graph_module import _LazyGraphModule

from fxtl_autopatch._races.harness import Gate, during, expect, same
from fxtl_autopatch._races.work import X
from patches.scenarios import Scenarios

scenarios = Scenarios("code_generation")


@scenarios.race("Recompilation required|in _lazy_forward")
def subgraph_is_marked_during_its_first_run() -> None:
    gate, module = Gate(), _LazyGraphModule({}, torch.fx.symbolic_trace(lambda t: t + 1).graph)
    generate = module.real_recompile
    module.real_recompile = lambda: (generate(), gate.stop())
    expect(same(during(gate, lambda: module(X), module.recompile)[0], X + 1), "a wrong result")
