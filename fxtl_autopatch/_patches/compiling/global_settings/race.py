"""The race that `fxtl-autopatch check` runs for global_settings."""

from collections.abc import Callable
from functools import partial

import torch

from fxtl_autopatch._races import work
from fxtl_autopatch._races.harness import Gate, Work, during, expect, scenario


def setting_survives(holder: Callable[[Gate], Work], change: Work, in_force: Work) -> None:
    gate = Gate()
    during(gate, holder(gate), change)
    expect(in_force(), "the setting was undone when the compile ended")


@scenario("global_settings", "was undone|mix of the legacy and new")
def matmul_precision_set_during_compile() -> None:
    change = partial(torch.set_float32_matmul_precision, "high")
    setting_survives(work.aot_trace, change, lambda: torch.backends.cuda.matmul.allow_tf32)
