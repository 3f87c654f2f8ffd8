"""The race that `fxtl-autopatch check` runs for jit_trace."""

import torch

from fxtl_autopatch._races.harness import Gate, Work, crossed, expect, need, scenario
from fxtl_autopatch._races.work import Net, X


@scenario("jit_trace", "lost a submodule")
def overlapping_jit_traces() -> None:
    trace = need(torch.jit, "trace")

    def tracing(gate: Gate) -> Work:
        net = Net(gate)
        return lambda: str(trace(net, X, check_trace=False).graph)

    whole = all(graph.count("CallMethod") == 2 for graph in crossed(tracing, tracing))
    expect(whole, "a trace lost a submodule")
    expect(torch.jit._trace._trace_module_map is None, "the map of modules was left set")
