"""The race that `fxtl-autopatch check` runs for metrics_context."""

import torch

from fxtl_autopatch._races import work
from fxtl_autopatch._races.harness import Gate, during, expect, need, scenario


@scenario("metrics_context", "another thread's compile")
def metrics_context_is_not_shared() -> None:
    context, gate = need(torch._dynamo.utils, "get_metrics_context"), Gate()
    busy = during(gate, work.backend(gate), lambda: context().in_progress())[1]
    expect(not busy, "a thread's metrics go into another thread's compile")
