"""The races of is_compiling, its checks for harm and its known limits."""

from functools import partial
from typing import Any

import torch
import torch.fx._symbolic_trace as st
from torch import nn

from fxtl_autopatch._patches.tracing.is_compiling.race import flags_stay_false
from fxtl_autopatch._races import work
from fxtl_autopatch._races.harness import Counting, Gate, during, expect, same
from fxtl_autopatch._races.work import X
from patches.scenarios import Scenarios

scenarios = Scenarios("is_compiling")


scenarios.race("saw True", name="is_compiling_during_compile")(
    partial(flags_stay_false, work.backend)
)


@scenarios.race("drifted")
def optimizer_during_compile() -> None:
    def train() -> Any:
        weight = nn.Parameter(torch.arange(4.0))
        for name in ("Adam", "ASGD", "NAdam", "RAdam"):
            for foreach in (False, True):
                weight.grad = weight.detach() + 1
                getattr(torch.optim, name)([weight], lr=0.1, foreach=foreach).step()
        return weight.detach()

    gate, wanted = Gate(), train()
    expect(same(during(gate, work.backend(gate), train)[1], wanted), "the optimizers drifted")


@scenarios.as_on_stock()
def compiled_code_reads_isolated_state():
    def function(t):
        flags = st.is_fx_tracing(), torch.compiler.is_compiling()
        return t + 1, flags, getattr(st, "_is_fx_tracing_flag", None)

    counting = Counting()
    compiled = torch.compile(function, backend=counting)
    return compiled(X)[1:], compiled(X)[1:], len(counting.graphs)
