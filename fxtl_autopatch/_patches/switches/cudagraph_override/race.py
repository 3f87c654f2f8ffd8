"""The race that `fxtl-autopatch check` runs for cudagraph_override."""

import torch

from fxtl_autopatch._races.harness import Counting, Gate, during, expect, need, scenario
from fxtl_autopatch._races.work import X, inside


@scenario("cudagraph_override", "built in")
def first_call_during_cudagraph_override() -> None:
    need(torch._dynamo.utils, "_get_cudagraph_override")
    gate, counting = Gate(), Counting()
    overriding = inside(lambda: torch._dynamo.override_cudagraphs(fwd=False))(gate)
    during(gate, overriding, lambda: torch.compile(lambda t: t + 1, backend=counting)(X))
    expect(not counting.graphs[0].meta.get("cudagraph_annotation"), "the override was built in")
