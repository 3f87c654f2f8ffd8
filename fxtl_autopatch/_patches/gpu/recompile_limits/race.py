"""The race that `fxtl-autopatch check` runs for recompile_limits."""

import torch

from fxtl_autopatch._races.harness import Counting, expect, need, scenario


@scenario("recompile_limits", "ran eagerly")
def devices_share_a_recompile_limit() -> None:
    """Dynamo guards on a device that is an argument, whether or not that device exists."""
    need(torch._dynamo.config, "recompile_limit")
    counting = Counting()
    function = torch.compile(lambda x, gpu: x + gpu.index, backend=counting, dynamic=False)
    for index in range(3):
        for size in range(2, 7):
            function(torch.ones(size), torch.device("cuda", index))
    expect(len(counting.runs) == 15, f"{15 - len(counting.runs)} of 15 calls ran eagerly")
