"""The races of make_fx, its checks for harm and its known limits."""

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from fxtl_autopatch._races import work
from fxtl_autopatch._races.harness import crossed, expect, same
from fxtl_autopatch._races.work import X, expect_healthy
from patches.scenarios import Scenarios
from patches.shared.tracers import LOST_PATCHER, make_fx_trace

scenarios = Scenarios("make_fx")


@scenarios.race(f"left changed: nn.Module|{LOST_PATCHER}")
def make_fx_outlasts_aot_trace() -> None:
    traced = crossed(work.aot_trace, make_fx_trace)[1]
    expect(same(traced(X), X.sin()), "the graph came out wrong")
    expect_healthy()


@scenarios.as_on_stock()
def control_flow_under_make_fx():
    return make_fx(lambda v: torch.cond(v.sum() > 0, torch.sin, torch.cos, (v,)))(X).code
