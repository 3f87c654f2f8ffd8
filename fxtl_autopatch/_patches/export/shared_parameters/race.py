"""The race that `fxtl-autopatch check` runs for shared_parameters."""

from functools import partial

import torch
from torch._functorch.aot_autograd import aot_module_simplified

from fxtl_autopatch._races import work
from fxtl_autopatch._races.harness import Gate, during, expect, same, scenario
from fxtl_autopatch._races.work import X


@scenario("shared_parameters", "fake parameter")
def shared_layer_during_aot_trace() -> None:
    gate, layer, graph = Gate(), torch.nn.Linear(4, 4), torch.fx.Graph()
    output = graph.call_module("layer", (graph.placeholder("x"),))
    graph.output((graph.call_function(work.pausing(gate), (output,)),))
    module, expected = torch.fx.GraphModule({"layer": layer}, graph), layer(X)
    compiling = partial(aot_module_simplified, module, [X], fw_compiler=work.boxed)
    compiled, seen = during(gate, compiling, lambda: layer.weight)
    expect(seen is layer.weight, "a bystander got a fake parameter")
    expect(same(compiled(X)[0], expected.sin()), "the compiled graph is wrong")
