"""The race that `fxtl-autopatch check` runs for lazy_backward."""

import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd

from fxtl_autopatch._races.harness import METRICS, Counting, Gate, during, expect, scenario
from fxtl_autopatch._races.work import X, boxed


@scenario("lazy_backward", f"compiled twice|{METRICS}")
def shared_backward_is_compiled_once() -> None:
    gate = Gate()
    counting = Counting(gate)
    compiler = aot_autograd(
        fw_compiler=boxed, bw_compiler=lambda *args: make_boxed_func(counting(*args))
    )
    compiled = torch.compile(lambda t: t.sin().sum(), backend=compiler)
    a, b = (compiled(X.clone().requires_grad_()) for _ in range(2))
    during(gate, a.backward, b.backward, may_wait=True)
    expect(len(counting.graphs) == 1, "the backward graph was compiled twice")
