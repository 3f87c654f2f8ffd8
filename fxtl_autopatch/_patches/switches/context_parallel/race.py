"""The race that `fxtl-autopatch check` runs for context_parallel."""

from typing import Any

import torch

from fxtl_autopatch._races.harness import Gate, during, expect, need, same, scenario
from fxtl_autopatch._races.ranks import first_of_two_ranks, module
from fxtl_autopatch._races.work import inside


def context_parallel() -> Any:
    """Returns a function that makes a block of it."""
    mesh = first_of_two_ranks().device_mesh.init_device_mesh("cpu", (2,))
    block = need(module("torch.distributed.tensor.experimental"), "context_parallel")
    return lambda: block(mesh, buffers=[torch.ones(1, 8)], buffer_seq_dims=[1])


def attend() -> Any:
    x = torch.arange(32.0).reshape(1, 1, 4, 8).sin()
    return torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)


@scenario("context_parallel", "spread over|sharding strategy")
def attention_beside_context_parallelism() -> None:
    gate, alone = Gate(), attend()
    found = during(gate, inside(context_parallel())(gate), attend)[1]
    expect(same(found, alone), "attention was spread over the ranks")
