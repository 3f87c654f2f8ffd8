"""The races of parallel_compiles, its checks for harm and its known limits."""

import os

import torch

from fxtl_autopatch._patches.compiling.parallel_compiles.race import building_slowly
from fxtl_autopatch._races import work
from fxtl_autopatch._races.harness import TIMEOUT, Gate, expect, same, start
from fxtl_autopatch._races.work import X
from patches.scenarios import Scenarios

scenarios = Scenarios("parallel_compiles")


@scenarios.harmless()
def failed_build_raises_in_the_call_that_compiled():
    def fail():
        raise OSError("the compiler is missing")

    gate = Gate()
    first = start(building_slowly(gate, fail), gate)
    second = start(work.first_call)
    if not os.environ.get("FXTL_DISABLE"):
        second.result()
    gate.opened.set()
    first.join(TIMEOUT), second.result()
    expect(isinstance(first.error, torch._dynamo.exc.BackendCompilerFailed), repr(first.error))
    expect("the compiler is missing" in str(first.error), "the error does not name its cause")


@scenarios.harmless()
def failed_build_under_suppress_errors_runs_eagerly():
    gate, torch._dynamo.config.suppress_errors = Gate(), True
    building = building_slowly(gate, lambda: 1 / 0)
    first = start(torch._dynamo.config.patch(suppress_errors=True)(building), gate)
    second = start(work.first_call)
    gate.opened.set()
    second.result()
    expect(same(first.result(), X.cos()), "the call did not fall back to eager")
