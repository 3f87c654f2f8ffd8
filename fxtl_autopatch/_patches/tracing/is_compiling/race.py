"""The race that `fxtl-autopatch check` runs for is_compiling."""

import torch

from fxtl_autopatch._races import work
from fxtl_autopatch._races.bystanders import Holder
from fxtl_autopatch._races.harness import Gate, during, expect, scenario


def _flags() -> list[str]:
    names = ("is_compiling", "is_exporting")
    return [name for name in names if getattr(torch.compiler, name, bool)()]


def flags_stay_false(holder: Holder) -> None:
    gate = Gate()
    seen = during(gate, holder(gate), _flags)[1]
    expect(not seen, f"an eager thread saw True from {' and '.join(seen)}")


@scenario("is_compiling", "saw True")
def is_compiling_during_export() -> None:
    flags_stay_false(work.export)
