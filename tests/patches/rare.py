"""Two-thread programs for features that few people use."""

from functools import partial

import torch

from fxtl_autopatch._patches.switches.context_parallel.race import attend, context_parallel
from fxtl_autopatch._races.harness import (
    Counting,
    Gate,
    Skip,
    Worker,
    during,
    expect,
    same,
    scenario,
)
from fxtl_autopatch._races.ranks import module
from fxtl_autopatch._races.work import X, inside


@scenario("context_parallel", "let in")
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


@scenario("context_parallel", "spread over|sharding strategy")
def compiled_attention_beside_context_parallelism():
    counting, gate, alone = Counting(), Gate(), attend()
    compiled = torch.compile(attend, backend=counting)
    found = during(gate, inside(context_parallel())(gate), compiled)[1]
    plain = "from_local" not in "".join(graph.code for graph in counting.graphs)
    expect(plain and same(found, alone), "attention was spread over the ranks")


@scenario("(alone)")
def context_parallelism_reaches_its_own_thread_and_helpers():
    def outcome(function):
        try:
            return function().tolist()
        except Exception as error:  # which shows as well that attention was given DTensors
            return type(error).__name__

    block = context_parallel()
    with block():
        return [outcome(attend), Worker(partial(outcome, attend)).result()]


class Branching(torch.nn.Module):
    """Its export needs a real value, which a draft reports as a failure."""

    def forward(self, x):
        return x.sin() if x.long().sum().item() > 0 else x.cos()


@scenario("export_state", "reports have")
def overlapping_drafts_keep_their_reports():
    drafts, gate = module("torch.export._draft_export"), Gate()

    def failures():
        result = drafts.draft_export(Branching(), (X,))
        return len((result[1] if isinstance(result, tuple) else result._report).failures)

    def export(*args, stock=drafts._export, **kwargs):
        gate.stop()
        return stock(*args, **kwargs)

    alone, drafts._export = failures(), export
    if not alone:
        raise Skip("this torch reports no failure here")
    found = during(gate, failures, failures, may_wait=True)
    expect(found == (alone, alone), f"the reports have {found} failures, not {alone}")
