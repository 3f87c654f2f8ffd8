"""The races of traced_imports, its checks for harm and its known limits."""

import math

import torch

from fxtl_autopatch._races import work
from fxtl_autopatch._races.harness import NESTED, Gate, during, expect, same
from fxtl_autopatch._races.work import X
from patches.scenarios import Scenarios

scenarios = Scenarios("traced_imports")


@scenarios.race(f"{NESTED}|Unsupported")
def import_of_math_compiled_beside_a_trace() -> None:
    def importing(x):

        return x * math.pi

    gate, compiled = Gate(), torch.compile(importing, backend="eager", fullgraph=True)
    _, got = during(gate, work.symbolic_trace(gate), lambda: compiled(X))
    expect(same(got, X * 3.141592653589793), "a wrong result")
