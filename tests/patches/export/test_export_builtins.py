"""The races of export_builtins, its checks for harm and its known limits."""

import math

import torch
from torch import nn

from fxtl_autopatch._patches.export.export_builtins.race import overrides_builtins
from fxtl_autopatch._races import work
from fxtl_autopatch._races.harness import (
    NESTED,
    Counting,
    Gate,
    crossed,
    during,
    expect,
    need,
    targets,
)
from fxtl_autopatch._races.work import X, expect_healthy, warm
from patches.scenarios import Scenarios

scenarios = Scenarios("export_builtins")


@scenarios.race(f"{NESTED}|compiled again|ran eagerly")
def warm_math_during_export() -> None:
    overrides_builtins()
    gate = Gate()
    during(gate, work.export(gate), warm(lambda t: t * math.pow(t.shape[-1], 2)))


@scenarios.race(f"{NESTED}|empty mode stack|mixed up|_tensor_min_max")
def export_ends_during_a_compile_of_max() -> None:
    overrides_builtins()

    def function(t):
        return max(t[0, 0], 3 * t[0, 0]) * min(t.shape[0], 9) * max([t.shape[1], 1])

    def compiling(gate):
        compiled = torch.compile(function, backend=Counting(gate), fullgraph=True, dynamic=True)
        return lambda: compiled(X)

    expect(crossed(work.export, compiling)[1] == 24, "max and min were mixed up")
    expect_healthy()


@scenarios.as_on_stock()
def export_with_builtins():
    class Clipped(nn.Module):
        def forward(self, x):
            return x * math.pow(max(x.shape[0], 1), 2)

    program = torch.export.export(Clipped(), (X,), strict=False)
    return targets(program.graph), targets(program.run_decompositions().graph)


@scenarios.limit(f"compiled again|wrong result|ran eagerly|{NESTED}")
def warm_max_during_export():
    need(torch._export.non_strict_utils, "_override_builtin_ops")
    gate = Gate()
    during(gate, work.export(gate), warm(lambda t: t * max(t.shape[-1], 1)))
