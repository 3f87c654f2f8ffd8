"""The races of export_decompositions, its checks for harm and its known limits."""

import torch

from fxtl_autopatch._patches.export.export_decompositions.race import decomposing
from fxtl_autopatch._races.harness import crossed, expect, targets
from fxtl_autopatch._races.work import expect_healthy
from patches.scenarios import Scenarios
from patches.shared.tracers import LOST_PATCHER

scenarios = Scenarios("export_decompositions")


@scenarios.race(f"left changed|{LOST_PATCHER}")
def overlapping_run_decompositions() -> None:
    kernels = dict(torch.ops.aten.linear.default.py_kernels)
    for program in crossed(decomposing, decomposing):
        expect("aten.linear.default" in targets(program.graph), "linear was not kept whole")
    expect(torch.ops.aten.linear.default.py_kernels == kernels, "a kernel table was left changed")
    expect_healthy()
