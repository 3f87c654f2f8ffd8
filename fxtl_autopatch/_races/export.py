"""Races with torch.export."""

import inspect
import io
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from . import work
from .harness import (
    Enough,
    Gate,
    Work,
    Worker,
    crossed,
    during,
    expect,
    need,
    same,
    scenario,
    targets,
)
from .work import Net, X, expect_healthy, warm


@scenario("export_state", "found a fake tensor|'NoneType' object is not iterable|empty mode stack")
def overlapping_exports() -> None:
    wanted = targets(torch.export.export(Net(), (X,), strict=False).graph)
    for program in crossed(work.export, work.export):
        expect(targets(program.graph) == wanted, "a graph came out wrong")
    expect_healthy()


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


@scenario("export_backend_flags", "came back on")
def backend_flags_after_overlapping_exports() -> None:
    @contextmanager
    def switched_off() -> Iterator[None]:  # alone, so that other faults of export do not hide it
        with sys.modules["torch.export._trace"]._ignore_backend_decomps():
            yield
            expect(not torch.backends.mkldnn.enabled, "oneDNN came back on in mid-export")

    crossed(work.inside(switched_off), work.inside(switched_off))
    expect_healthy()


def decomposing(gate: Gate) -> Work:
    """Keeps `linear` whole, and stops while it lowers `relu`."""
    need(sys.modules["torch.export.exported_program"], "_override_composite_implicit_decomp")
    program = torch.export.export(Net(), (X,), strict=False)
    return lambda: program.run_decompositions({torch.ops.aten.relu.default: work.pausing(gate)})


@scenario("export_decompositions", "was lowered to")
def make_fx_during_run_decompositions() -> None:
    def lowered() -> list[str]:
        linear = lambda x: torch.nn.functional.linear(x, x)  # noqa: E731
        return targets(make_fx(linear, tracing_mode="symbolic")(X).graph)

    gate, wanted = Gate(), lowered()
    got = during(gate, decomposing(gate), lowered)[1]
    expect(got == wanted, f"a bystander's graph was lowered to {got}")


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
