"""The race that `fxtl-autopatch check` runs for export_builtins."""

import math
import sys
from typing import Any

import torch
from torch import nn

from fxtl_autopatch._races.harness import Gate, during, expect, need, scenario
from fxtl_autopatch._races.work import X, expect_healthy


def overrides_builtins() -> Any:
    return need(sys.modules["torch._export.non_strict_utils"], "_override_builtin_ops")


@scenario("export_builtins", "math.pow and max gave")
def builtins_during_export() -> None:
    overrides_builtins()
    gate = Gate()

    class Largest(nn.Module):  # type: ignore[misc]
        def forward(self, x: Any) -> Any:
            gate.stop()
            return max(x, x.sin())  # needs export's own max

    def look() -> object:
        return repr(math.pow(2, 3)), max([torch.tensor(1), 2])

    wanted = look()
    seen = during(gate, lambda: torch.export.export(Largest(), (X,), strict=False), look)[1]
    expect(repr(seen) == repr(wanted), f"a bystander's math.pow and max gave {seen}")
    expect_healthy()
