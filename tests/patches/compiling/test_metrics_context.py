"""The races of metrics_context, its checks for harm and its known limits."""

import torch

from fxtl_autopatch._races import work
from fxtl_autopatch._races.harness import METRICS, Gate, during, expect
from fxtl_autopatch._races.work import X, expect_healthy
from patches.scenarios import Scenarios

scenarios = Scenarios("metrics_context")


@scenarios.race(METRICS)
def first_backward_during_compile() -> None:
    x, gate = X.clone().requires_grad_(), Gate()
    loss = torch.compile(lambda t: t.cos().sum(), backend="aot_eager")(x)
    during(gate, work.backend(gate), loss.backward, may_wait=True)
    expect(torch.allclose(x.grad, -X.sin()), "the gradient is wrong")
    expect_healthy()
