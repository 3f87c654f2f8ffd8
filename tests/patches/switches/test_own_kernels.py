"""The races of own_kernels, its checks for harm and its known limits."""

import torch
from torch._dynamo.backends.common import aot_autograd
from torch.nn import attention

from fxtl_autopatch._patches.switches.own_kernels.race import attend
from fxtl_autopatch._races import work
from fxtl_autopatch._races.harness import Gate, Worker, during, expect
from fxtl_autopatch._races.kernels import only
from patches.scenarios import Scenarios
from patches.shared.threads import idle_thread

scenarios = Scenarios("own_kernels")


@scenarios.race("another's kernel")
def compile_beside_another_kernel_choice():
    def kernels():
        graphs = []
        backend = aot_autograd(fw_compiler=lambda g, i: graphs.append(g) or work.boxed(g, i))
        torch.compile(lambda t: attend(t), backend=backend)(torch.ones(1, 2, 4, 8))
        return [str(node.target) for node in graphs[0].graph.nodes]

    gate = Gate()
    expect(during(gate, only("MATH")(gate), kernels)[1] == kernels(), "it has another's kernel")


@scenarios.as_on_stock()
def own_kernel_choice_reaches_checkpoints_and_helpers():
    idle_thread()
    x = torch.ones(1, 2, 4, 8, requires_grad=True)

    def step():
        y = torch.utils.checkpoint.checkpoint(attend, x, use_reentrant=False)
        return type(y.grad_fn).__name__, torch.autograd.grad(y.sum(), x)[0].tolist()

    with attention.sdpa_kernel(attention.SDPBackend.MATH):
        torch.backends.cudnn.benchmark = True  # which is to outlast the block
        found = [step(), Worker(step).result()]
    return found, step(), torch.backends.cudnn.benchmark
