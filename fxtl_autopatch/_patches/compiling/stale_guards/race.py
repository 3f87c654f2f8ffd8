"""The race that `fxtl-autopatch check` runs for stale_guards."""

import types

import torch

from fxtl_autopatch._races.harness import Counting, Gate, during, expect, same, scenario
from fxtl_autopatch._races.work import X


@scenario("stale_guards", "old value")
def value_changed_during_a_compile() -> None:
    gate, settings = Gate(), types.SimpleNamespace(gain=2)
    compiled = torch.compile(lambda t: t * settings.gain, backend=Counting(gate))
    during(gate, lambda: compiled(X), lambda: setattr(settings, "gain", 5))
    expect(same(compiled(X), X * 5), "compiled code keeps the old value")
