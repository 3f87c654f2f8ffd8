"""The race that `fxtl-autopatch check` runs for parallel_compiles."""

import threading
from collections.abc import Callable
from typing import Any

import torch

from fxtl_autopatch._races import work
from fxtl_autopatch._races.harness import TIMEOUT, Gate, Work, expect, same, scenario, start, wait
from fxtl_autopatch._races.work import X


def building_slowly(gate: Gate, build: Callable[[], object] = lambda: torch.cos) -> Work:
    """A compile whose backend waits for one kernel as Inductor does. `build` runs in Inductor's
    pool, once the gate is open."""
    from torch._inductor import async_compile, codecache
    from torch._inductor import config as inductor

    def in_the_pool() -> object:
        wait(gate.opened)
        return build()

    def backend(graph: Any, inputs: object) -> Any:
        inductor.compile_threads = 2
        compiler = async_compile.AsyncCompile()
        scope = {"kernel": codecache.LambdaFuture(compiler.submit(in_the_pool).result)}
        gate.reached = True
        threading.current_thread().still.set()  # type: ignore[attr-defined]
        compiler.wait(scope)
        return lambda x: (scope["kernel"](x),)

    return lambda: torch.compile(lambda t: t.cos(), backend=backend)(X)


@scenario("parallel_compiles", "waited for")
def compile_while_anothers_kernel_is_built() -> None:
    gate, traced = Gate(), threading.Event()
    first = start(building_slowly(gate), gate)

    def compile_another() -> None:
        work.first_call()
        traced.set()

    second = start(compile_another)
    in_time = traced.wait(TIMEOUT / 9)  # on stock this is how the race ends, so it is kept short
    gate.opened.set()
    second.result()
    expect(same(first.result(), X.cos()), "the kernel is wrong")
    expect(in_time, "a compile waited for another's kernel to be built")
