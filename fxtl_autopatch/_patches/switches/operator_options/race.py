"""The race that `fxtl-autopatch check` runs for operator_options."""

import torch
from torch._dynamo import config

from fxtl_autopatch._races.harness import crossed, expect, scenario
from fxtl_autopatch._races.work import inside


@scenario("operator_options", "stayed lifted")
def overlapping_eager_operators() -> None:
    before = config.cache_size_limit
    calling = inside(torch._dynamo.utils.disable_cache_limit)  # as flex_attention and cond do
    crossed(calling, calling)
    expect(config.cache_size_limit == before, "the recompile limit stayed lifted")
