"""The race that `fxtl-autopatch check` runs for onnx_export."""

import inspect
import io
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from fxtl_autopatch._races.harness import Enough, Gate, during, expect, scenario
from fxtl_autopatch._races.work import X


@scenario("onnx_export", "in an ONNX export")
def inference_during_onnx_export() -> None:
    gate = Gate()

    class Stopping(nn.Module):  # type: ignore[misc]
        def forward(self, x: Any) -> Any:
            gate.stop()
            raise Enough  # writing the file would need the onnx package

    def export() -> None:
        has_two = "dynamo" in inspect.signature(torch.onnx.export).parameters
        with suppress(Enough):
            torch.onnx.export(
                Stopping(), (X,), io.BytesIO(), **{"dynamo": False} if has_two else {}
            )

    seen = during(gate, export, torch.onnx.is_in_onnx_export)[1]
    expect(not seen, "a bystander was told that it is in an ONNX export")
