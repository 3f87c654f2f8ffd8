"""The races of node_meta, its checks for harm and its known limits."""

import torch
from torch import nn

from fxtl_autopatch._races import work
from fxtl_autopatch._races.bystanders import beside
from fxtl_autopatch._races.harness import Gate, Work, crossed, expect, need
from fxtl_autopatch._races.work import Net, X, warm
from patches.scenarios import Scenarios

scenarios = Scenarios("node_meta")


@scenarios.race("compiled again")
def warm_call_during_annotate() -> None:
    annotate = need(torch.fx.traceback, "annotate")
    beside(work.inside(lambda: annotate({"owner": "another thread"})), warm)


@scenarios.race("left behind")
def interpreter_outlasts_aot_trace() -> None:
    def interpret(gate: Gate) -> Work:
        graph = torch.fx.Graph()
        node = graph.call_function(work.pausing(gate), (graph.placeholder("x"),))
        node.meta["val"] = X
        graph.output(node)
        return lambda: torch.fx.Interpreter(torch.fx.GraphModule(nn.Module(), graph)).run(X)

    crossed(work.aot_trace, interpret)
    left = torch.fx.traceback.get_current_meta()
    expect(not left, f"node metadata was left behind: {sorted(left)}")


@scenarios.as_on_stock()
def recorded_stack_traces():
    tracer = torch.fx.Tracer()
    tracer.record_stack_traces = True
    graph = tracer.trace(nn.Sequential(Net()))
    exported = torch.export.export(nn.Sequential(Net()), (X,), strict=False).graph
    innermost = [(n.stack_trace or "").split("File")[-1] for n in graph.nodes if "call" in n.op]
    return innermost, [n.stack_trace for n in exported.nodes]
