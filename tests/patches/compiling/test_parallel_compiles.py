"""The races of parallel_compiles, its checks for harm and its known limits."""

import os
import threading

import torch
from torch._inductor import async_compile, codecache

from fxtl_autopatch._patches.compiling.parallel_compiles.race import building_slowly
from fxtl_autopatch._races import work
from fxtl_autopatch._races.harness import TIMEOUT, Gate, during, expect, same, start, wait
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


@scenarios.race("waited for")
def three_threads_kernels_are_built_at_once():
    def building():
        try:
            all_three.wait()
        except threading.BrokenBarrierError:
            alone.append(True)
        return torch.cos

    # On stock each build waits in vain for the others, so that wait is kept short.
    all_three, alone, gates = (
        threading.Barrier(3, timeout=TIMEOUT / 18),
        [],
        [Gate() for _ in "abc"],
    )
    torch._inductor.config.compile_threads = 3
    async_compile.AsyncCompile.pool.cache_clear()
    async_compile.AsyncCompile.pool()
    workers = [start(building_slowly(gate, building)) for gate in gates]
    for gate in gates:
        gate.opened.set()
    expect(all(same(worker.result(), X.cos()) for worker in workers), "a kernel is wrong")
    expect(not alone, "a build waited for another's")


@scenarios.harmless()
def backend_that_runs_its_kernel_gets_the_built_one():
    """Inductor tries kernels out while it compiles, and another thread may be waiting just then."""

    def backend(graph, inputs):
        torch._inductor.config.compile_threads = 2
        compiler = async_compile.AsyncCompile()
        build = compiler.submit(lambda: (wait(may_build), torch.cos)[1])
        scope = {"kernel": codecache.LambdaFuture(build.result)}
        gate.stop()
        threading.Timer(0, may_build.set).start()
        compiler.wait(scope)
        tried.append(scope["kernel"](X))
        return graph.forward

    gate, may_build, tried = Gate(), threading.Event(), []
    compiled = torch.compile(lambda t: t.cos(), backend=backend)
    found = during(gate, lambda: compiled(X), work.first_call, may_wait=True)[0]
    expect(same(found, X.cos()) and same(tried[0], X.cos()), "the kernel is wrong")
