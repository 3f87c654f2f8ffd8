"""The race that `fxtl-autopatch check` runs for jit_script."""

import types
from typing import Any

import torch

from fxtl_autopatch._races.harness import Gate, during, expect, need, same, scenario
from fxtl_autopatch._races.work import X


class _Settings(types.ModuleType):
    """TorchScript reads `scale` in the middle of compiling a method."""

    gate = Gate(armed=False)
    scale = property(lambda self: self.gate.stop() or 0.5)


SETTINGS: Any = _Settings("settings")


class Scaled(torch.nn.Module):  # type: ignore[misc]
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * SETTINGS.scale


@scenario("jit_script", "forward|method|already defined|redefine")
def models_scripted_side_by_side() -> None:
    SETTINGS.gate = gate = Gate()

    def script() -> Any:
        return need(torch.jit, "script")(Scaled())(X)

    results = during(gate, script, script, may_wait=True)
    expect(all(same(result, X / 2) for result in results), "a scripted forward is wrong")
