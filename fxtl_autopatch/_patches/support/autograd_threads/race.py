"""The race that `fxtl-autopatch check` runs for autograd_threads."""

import threading
from typing import Any

import torch

from fxtl_autopatch._races.harness import expect, scenario


@scenario("autograd_threads")
def engine_thread_sees_its_callers_state() -> None:
    """Past 60 nested backward calls the engine moves to a thread of its own, as on a GPU."""
    seen = {}

    class Nested(torch.autograd.Function):  # type: ignore[misc]
        @staticmethod
        def forward(ctx: Any, x: Any, depth: int) -> Any:
            ctx.depth = depth
            return x.clone()

        @staticmethod
        def backward(ctx: Any, gradient: Any) -> Any:
            seen[threading.get_ident()] = torch.fx.traceback.has_preserved_node_meta()
            if ctx.depth:
                descend(ctx.depth - 1)
            return gradient, None

    def descend(depth: int) -> None:
        with torch.enable_grad():
            Nested.apply(torch.ones((), requires_grad=True), depth).backward()

    with torch.fx.traceback.preserve_node_meta():
        descend(64)
    expect(len(seen) > 1 and all(seen.values()), "the engine's thread lost its caller's state")
    seen.clear()  # the engine starts another thread if the last is not yet back in its pool
    descend(64)
    expect(not any(seen.values()), "the engine's thread kept an earlier caller's state")
