"""The races of context_parallel, its checks for harm and its known limits."""

from functools import partial

import torch

from fxtl_autopatch._patches.switches.context_parallel.race import attend, context_parallel
from fxtl_autopatch._races.harness import (
    Counting,
    Gate,
    Worker,
    during,
    expect,
    same,
)
from fxtl_autopatch._races.work import inside
from patches.scenarios import Scenarios

scenarios = Scenarios("context_parallel")


@scenarios.race("let in")
def second_context_parallel_block_is_refused():
    def second():
        try:
            with block():
                return ""
        except RuntimeError as error:
            return str(error)

    gate, block = Gate(), context_parallel()
    stock = torch.nn.functional.scaled_dot_product_attention
    expect("another thread" in during(gate, inside(block)(gate), second)[1], "a second was let in")
    expect(second() == "", "a later block was refused")
    expect(torch.nn.functional.scaled_dot_product_attention is stock, "attention stayed replaced")


@scenarios.race("spread over|sharding strategy")
def compiled_attention_beside_context_parallelism():
    counting, gate, alone = Counting(), Gate(), attend()
    compiled = torch.compile(attend, backend=counting)
    found = during(gate, inside(context_parallel())(gate), compiled)[1]
    plain = "from_local" not in "".join(graph.code for graph in counting.graphs)
    expect(plain and same(found, alone), "attention was spread over the ranks")


@scenarios.as_on_stock()
def context_parallelism_reaches_its_own_thread_and_helpers():
    def outcome(function):
        try:
            return function().tolist()
        except NotImplementedError as error:  # DTensor has no rule for attention on the CPU
            assert "sharding strategy" in str(error), error
            return "attention was given DTensors"

    block = context_parallel()
    with block():
        return [outcome(attend), Worker(partial(outcome, attend)).result()]
