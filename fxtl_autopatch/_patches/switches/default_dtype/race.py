"""The race that `fxtl-autopatch check` runs for default_dtype."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from fxtl_autopatch._races.harness import Gate, Work, crossed, expect, scenario


@contextmanager
def default_dtype(dtype: Any) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


@scenario("default_dtype", "another's dtype")
def overlapping_default_dtypes() -> None:
    def building(dtype: Any, gate: Gate) -> Work:
        def build() -> Any:
            with default_dtype(dtype):
                gate.stop()
                return torch.nn.Linear(2, 2).weight.dtype

        return build

    half, double = torch.float16, torch.float64
    found = crossed(lambda gate: building(half, gate), lambda gate: building(double, gate))
    expect(found == (half, double), "a layer got another's dtype")
    expect(torch.ones(1).dtype == torch.float32, "another's dtype stayed the default")
