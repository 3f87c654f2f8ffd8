"""The race that `fxtl-autopatch check` runs for parametrize_cache."""

import torch
from torch.nn.utils import parametrizations, parametrize

from fxtl_autopatch._races.harness import Gate, during, expect, scenario
from fxtl_autopatch._races.work import X, inside


@scenario("parametrize_cache", "old weights")
def training_during_parametrize_cached() -> None:
    layer, gate = parametrizations.weight_norm(torch.nn.Linear(4, 4, bias=False)), Gate()

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def train() -> bool:
        before = layer(X)
        layer.parametrizations.weight.original0.mul_(2)
        return bool(torch.allclose(layer(X), 2 * before))

    expect(during(gate, inside(parametrize.cached)(gate), train)[1], "a layer kept its old weights")
