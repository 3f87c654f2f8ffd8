"""The races of profiler_threads, its checks for harm and its known limits."""

from concurrent.futures import ThreadPoolExecutor

import torch

from fxtl_autopatch._races.harness import (
    TIMEOUT,
    expect,
)
from fxtl_autopatch._races.work import X
from patches.scenarios import Scenarios

scenarios = Scenarios("profiler_threads")


@scenarios.race("let|died|[pP]rofiler|INTERNAL ASSERT")
def profile_stopped_by_another_thread():
    profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
    profile.start()
    X.sin()
    with ThreadPoolExecutor(1) as pool:
        error = pool.submit(profile.stop).exception(TIMEOUT)
    expect("another thread" in str(error), "it was let through")
    profile.stop()
    expect("aten::sin" in {event.name for event in profile.events()}, "the trace was let go")
