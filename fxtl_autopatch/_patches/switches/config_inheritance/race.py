"""The race that `fxtl-autopatch check` runs for config_inheritance."""

import torch
from torch._dynamo import config

from fxtl_autopatch._races.harness import Worker, expect, scenario


@scenario("config_inheritance", "not the 64")
def assignment_reaches_new_threads() -> None:
    config.cache_size_limit = 64
    torch._inductor.config.triton.unique_kernel_names = "assigned"
    limit = Worker(lambda: Worker(lambda: config.cache_size_limit).result()).result()
    expect(limit == 64, f"a new thread's recompile limit is {limit}, not the 64 assigned")
    nested = Worker(lambda: torch._inductor.config.triton.unique_kernel_names).result()
    expect(nested == "assigned", "a nested option was not handed on")
