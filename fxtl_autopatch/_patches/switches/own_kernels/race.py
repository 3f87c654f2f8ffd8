"""The race that `fxtl-autopatch check` runs for own_kernels."""

from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from fxtl_autopatch._races.harness import Gate, during, expect, same, scenario
from fxtl_autopatch._races.kernels import only


def attend(t: Any) -> Any:
    return torch.nn.functional.scaled_dot_product_attention(t, t, t)


@scenario("own_kernels", "gradient|different (metadata|number)")
def recompute_beside_another_kernel_choice() -> None:
    x, gate = torch.linspace(0, 1, 64).reshape(1, 2, 4, 8).requires_grad_(), Gate()
    alone, pending = (checkpoint(attend, x, use_reentrant=False).square().sum() for _ in range(2))
    _, (found,) = during(gate, only("MATH")(gate), lambda: torch.autograd.grad(pending, x))
    expect(same(found, torch.autograd.grad(alone, x)[0]), "the gradient is wrong")
