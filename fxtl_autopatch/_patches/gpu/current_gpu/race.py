"""The race that `fxtl-autopatch check` runs for current_gpu."""

from typing import Any
from unittest import mock

import torch

from fxtl_autopatch._races.harness import Counting, expect, need, scenario
from fxtl_autopatch._races.work import X


@scenario("current_gpu", "another GPU's graph")
def graph_that_names_a_bare_cuda() -> None:
    need(torch._dynamo.source, "CallFunctionNoArgsSource")
    counting, gpu = Counting(), [0]
    placed = torch.compiler.allow_in_graph(lambda x, device: x + 1)
    function = torch.compile(lambda x: placed(x, "cuda"), backend=counting)
    two_gpus: dict[str, Any] = {"is_initialized": lambda: True, "device_count": lambda: 2}
    with mock.patch.multiple(torch.cuda, current_device=lambda: gpu[0], **two_gpus):
        for gpu[0] in (0, 1, 0):
            function(X)
    expect(len(counting.graphs) == 2, "a call ran another GPU's graph")
