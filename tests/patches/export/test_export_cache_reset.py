"""The races of export_cache_reset, its checks for harm and its known limits."""

import threading
from typing import Any

import torch

from fxtl_autopatch._patches.export.export_cache_reset.race import Plain, export_strictly
from fxtl_autopatch._races.harness import Counting, Gate, Worker, expect, start, wait
from fxtl_autopatch._races.work import X
from patches.scenarios import Scenarios

scenarios = Scenarios("export_cache_reset")


@scenarios.harmless()
def strict_exports_use_up_no_limit() -> None:
    """On stock each export empties the cache. Patched it is kept, and must not fill up."""
    torch._dynamo.config.cache_size_limit = torch._dynamo.config.accumulated_cache_size_limit = 2
    counting = Counting()
    compiled = torch.compile(Plain(), backend=counting, dynamic=False)
    compiled(X)
    Worker(lambda: export_strictly(3)).result()
    compiled(X[0])
    expect((len(counting.graphs), len(counting.runs)) == (2, 2), "a call silently ran eagerly")


@scenarios.race("thrown away|died with status -11")
def strict_export_during_first_call() -> None:
    gate = Gate()
    counting = Counting(gate)
    compiled = torch.compile(Plain(), backend=counting)
    exported = threading.Event()
    # The code is kept only for a thread that is still alive.
    first = start(lambda: (compiled(X), wait(exported), compiled(X)), gate)
    second = start(export_strictly)
    gate.opened.set()
    second.result()
    exported.set()
    first.result()
    expect((len(counting.graphs), len(counting.runs)) == (1, 2), "the graph was thrown away")


@scenarios.race("being freed")
def strict_export_while_another_clears_the_cache() -> None:
    gate, eval_frame = Gate(), torch._dynamo.eval_frame
    clear = eval_frame.reset_code

    def clear_slowly(code: Any) -> None:
        gate.stop()
        clear(code)

    def export() -> None:
        torch._dynamo.export(Plain())(X)

    eval_frame.reset_code = clear_slowly
    first, second = start(export, gate), start(export)
    gate.opened.set()
    first.result(), second.result()
    expect(second.waited, "it used a cache that was being freed")
