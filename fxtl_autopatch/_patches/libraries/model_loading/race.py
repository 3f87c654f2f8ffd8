"""The race that `fxtl-autopatch check` runs for model_loading."""

import torch

from fxtl_autopatch._races.harness import Gate, during, expect, scenario
from fxtl_autopatch._races.libraries import library
from fxtl_autopatch._races.work import inside


@scenario("model_loading", "no weights")
def layer_built_during_empty_weights() -> None:
    gate, empty = Gate(), library("accelerate").init_empty_weights
    layer = during(gate, inside(empty)(gate), lambda: torch.nn.Linear(2, 2))[1]
    expect(not layer.weight.is_meta, "a bystander's layer has no weights")
