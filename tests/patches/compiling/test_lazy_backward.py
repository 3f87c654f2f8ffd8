"""The races of lazy_backward, its checks for harm and its known limits."""

import torch

from fxtl_autopatch._races import work
from fxtl_autopatch._races.harness import METRICS, Gate, Worker, during, expect
from fxtl_autopatch._races.work import X
from patches.scenarios import Scenarios

scenarios = Scenarios("lazy_backward")


@scenarios.harmless()
def warm_backward_during_compile() -> None:
    compiled, gate = torch.compile(lambda t: t.cos().sum(), backend="aot_eager"), Gate()

    def step() -> None:
        compiled(X.clone().requires_grad_()).backward()

    step()
    during(gate, work.backend(gate), step)


@scenarios.race(METRICS)
def backend_waits_for_a_first_backward():
    loss = torch.compile(lambda t: t.cos().sum(), backend="aot_eager")(X.clone().requires_grad_())

    def backend(graph, inputs):
        helper = Worker(loss.backward)
        helper.result()
        expect(not helper.waited, "the backward had to wait")
        return graph.forward

    torch.compile(lambda t: t + 1, backend=backend)(X)
