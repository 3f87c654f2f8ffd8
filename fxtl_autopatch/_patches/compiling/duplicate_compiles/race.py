"""The race that `fxtl-autopatch check` runs for duplicate_compiles."""

from typing import Any

import torch

from fxtl_autopatch._races.harness import Counting, Gate, expect, same, scenario, start


@scenario("duplicate_compiles", "compiles for 6 shapes")
def same_shapes_are_compiled_once() -> None:
    counting = Counting()
    compiled = torch.compile(lambda t: t.sin() * 2, backend=counting, dynamic=False)
    for length in range(3, 9):
        counting.gate, x = Gate(), torch.ones(length)

        def call(x: Any = x) -> Any:
            with torch._dynamo.config.patch(accumulated_cache_size_limit=8):  # as the other limit
                return compiled(x)

        workers = [start(call) for _ in range(3)]
        counting.gate.opened.set()
        expect(all(same(w.result(), x.sin() * 2) for w in workers), "a result is wrong")
    for length in range(3, 9):
        compiled(torch.ones(length))
    compiles, eager = len(counting.graphs), 24 - len(counting.runs)
    expect((compiles, eager) == (6, 0), f"{compiles} compiles for 6 shapes, {eager} eager calls")
