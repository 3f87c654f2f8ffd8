"""The race that `fxtl-autopatch check` runs for profiler_threads."""

import torch

from fxtl_autopatch._races.harness import Gate, during, expect, scenario
from fxtl_autopatch._races.work import inside


@scenario("profiler_threads", "let in|died|INTERNAL ASSERT|[pP]rofiler")
def second_profile_is_refused() -> None:
    def second() -> str:
        try:
            torch.profiler.profile(activities=only_cpu).start()
        except RuntimeError as error:
            return str(error)
        return ""

    gate, only_cpu = Gate(), [torch.profiler.ProfilerActivity.CPU]
    first = inside(lambda: torch.profiler.profile(activities=only_cpu))
    expect("profiling already" in during(gate, first(gate), second)[1], "a second was let in")
