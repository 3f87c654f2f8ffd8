"""The race that `fxtl-autopatch check` runs for export_cache_reset."""

from typing import Any

import torch
from torch import nn

from fxtl_autopatch._races.harness import Worker, expect, same, scenario
from fxtl_autopatch._races.work import X, warm


class Plain(nn.Module):  # type: ignore[misc]
    def forward(self, x: Any) -> Any:
        return x.sin()


def export_strictly(times: int = 1) -> None:
    for _ in range(times):
        expect(same(torch.export.export(Plain(), (X,), strict=True).module()(X), X.sin()), "wrong")


@scenario("export_cache_reset", "compiled again")
def warm_call_after_strict_export() -> None:
    call = warm(Plain())
    Worker(export_strictly).result()
    call()
