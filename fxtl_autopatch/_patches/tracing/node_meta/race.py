"""The race that `fxtl-autopatch check` runs for node_meta."""

import torch

from fxtl_autopatch._races.harness import Gate, during, expect, scenario
from fxtl_autopatch._races.work import Net


@scenario("node_meta", "foreign stack traces")
def stack_trace_crosses_threads() -> None:
    gate = Gate()

    def annotate() -> None:
        with torch.fx.traceback.preserve_node_meta():
            torch.fx.traceback.set_stack_trace(["the other thread's"])
            gate.stop()

    traced = during(gate, annotate, lambda: torch.fx.symbolic_trace(Net()))[1]
    expect(not any(n.stack_trace for n in traced.graph.nodes), "nodes have foreign stack traces")
