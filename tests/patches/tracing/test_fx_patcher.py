"""The races of fx_patcher, its checks for harm and its known limits."""

import builtins
import importlib
import math
import os
import random
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from math import sqrt
from typing import Any
from unittest import mock

import torch
import torch.fx._symbolic_trace as st
import torch.nn.attention
from torch import nn
from torch._dynamo import config

from fxtl_autopatch._patches.tracing.fx_patcher.race import eager_module
from fxtl_autopatch._races import work
from fxtl_autopatch._races.bystanders import beside
from fxtl_autopatch._races.harness import (
    FOREIGN_TRACER,
    NESTED,
    SCENARIOS,
    TIMEOUT,
    Gate,
    Skip,
    Work,
    Worker,
    crossed,
    during,
    expect,
    need,
    start,
    targets,
)
from fxtl_autopatch._races.work import Net, X, expect_healthy, warm
from fxtl_autopatch._state import shared_changes
from patches.scenarios import Scenarios
from patches.shared.interrupts import interrupt_at_call
from patches.shared.tracers import (
    CRASHES,
    LOST_PATCHER,
    TRACES,
    backward_compile,
    in_a_trace,
    make_fx_trace,
)

scenarios = Scenarios("fx_patcher")


def warm_module() -> Work:
    net = Net()
    net.linear.register_forward_hook(lambda module, inputs, output: output + 1)
    return warm(net)


def warm_math() -> Work:
    return warm(lambda t: t / math.sqrt(t.shape[-1]))


for _holder in TRACES:
    _name = f"warm_module_during_{_holder.__name__}"
    scenarios.race(CRASHES, name=_name)(partial(beside, _holder, warm_module))
    # On stock only `symbolic_trace` catches an eager module, which is the race that `check` runs.
    if (_name := f"eager_module_during_{_holder.__name__}") not in SCENARIOS:
        scenarios.harmless(name=_name)(partial(beside, _holder, eager_module))


scenarios.race(CRASHES, name="warm_math_during_symbolic_trace")(
    partial(beside, work.symbolic_trace, warm_math)
)


@torch.fx.wrap
def leaf(x: Any) -> Any:
    return x.cos()


def uses_wrapped_functions(gate: Gate) -> Work:
    def function(x: Any) -> Any:
        gate.stop()
        return leaf(x) * sqrt(x.size(0)) * math.floor(x.size(1))

    return lambda: torch.fx.symbolic_trace(function)


@scenarios.race(FOREIGN_TRACER)
def overlapping_symbolic_traces() -> None:
    for traced in crossed(work.symbolic_trace, work.symbolic_trace):
        expect(targets(traced.graph) == ["linear", "drop", "relu"], "a graph came out wrong")
    expect_healthy()


@scenarios.race(f"not Proxy|{LOST_PATCHER}")
def overlapping_traces_of_wrapped_functions() -> None:
    originals = [leaf, sqrt, math.floor]
    for traced in crossed(uses_wrapped_functions, uses_wrapped_functions):
        called = [node.target for node in traced.graph.nodes]
        expect(all(f in called for f in originals), "a graph calls a wrapper, not the function")
    expect([leaf, sqrt, math.floor] == originals, "a wrapper was left in place")
    expect_healthy()


@scenarios.race(f"{NESTED}|silently changed|{FOREIGN_TRACER}")
def trace_resumes_during_compile() -> None:
    traced, _ = crossed(work.symbolic_trace, work.backend)
    expect(targets(traced.graph) == ["linear", "drop", "relu"], "the graph silently changed")
    expect_healthy()


@scenarios.race(f"{NESTED}|compiled again")
def warm_wrapped_function_during_compile() -> None:
    beside(work.aot_trace, lambda: warm(lambda t: leaf(t) + 1))


@scenarios.harmless()
def helper_thread_joins_the_trace() -> None:
    class Branching(nn.Module):
        def __init__(self, run: Callable[..., Any]) -> None:
            super().__init__()
            self.net, self.run = Net(), run

        def forward(self, x: Any) -> Any:
            return self.run(self.net, x) * self.run(lambda t: math.sqrt(t.size(0)), x)

    inline = torch.fx.symbolic_trace(Branching(lambda f, x: f(x)))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result(TIMEOUT)
        helped = torch.fx.symbolic_trace(Branching(lambda f, x: pool.submit(f, x).result(TIMEOUT)))
    expect(helped.code == inline.code, "the helper's part of the graph differs")


CALL, GETATTR = nn.Module.__call__, nn.Module.__getattr__


@scenarios.as_on_stock()
def own_patcher_and_saved_originals():
    with st._Patcher() as patcher:
        patcher.patch_method(nn.Module, "__call__", lambda m, x: -CALL(m, x), deduplicate=False)
        negated = nn.Sequential(nn.ReLU(), nn.Identity())(X).tolist(), len(patcher.patches_made)
    return negated, nn.Module.__call__ is CALL is st._orig_module_call


@scenarios.as_on_stock()
def replaced_module_call():
    def lean(module, *args):
        return module.forward(*args)

    with mock.patch.object(nn.Module, "__call__", lean):
        return torch.fx.symbolic_trace(Net()).code, nn.Module.__call__ is lean


@scenarios.as_on_stock()
def nested_and_recursive_traces():
    class Recursive(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def forward(self, x, depth=2):
            inner.append(torch.fx.symbolic_trace(Net()).code)
            return self(self.net(x), depth - 1) if depth else x * math.sqrt(x.size(0))

    inner = []
    try:
        graph = torch.fx.symbolic_trace(nn.Sequential(Recursive())).graph
    except KeyError as error:  # the oldest versions cannot trace a module that calls itself
        return inner, repr(error)
    return inner, [(str(n.target), list(n.meta.get("nn_module_stack", ()))) for n in graph.nodes]


@scenarios.as_on_stock()
def real_values_inside_a_trace():
    def compute():
        with revert():
            return nn.ReLU()(X).tolist()

    revert = need(st, "_maybe_revert_all_patches")
    return in_a_trace(compute)


@scenarios.as_on_stock()
def python_itself_while_others_trace():
    def parts():
        functions = importlib._bootstrap._get_module_lock, random.setstate
        functions += (threading.Thread.run,)
        keys = {type(key) for module in (builtins, math) for key in vars(module)}
        return [function.__code__.co_filename for function in functions], keys

    config.cache_size_limit = 64
    gate = Gate()
    return during(gate, work.symbolic_trace(gate), parts)[1]


@scenarios.as_on_stock()
def forward_hands_work_to_threads():
    class FansOut(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.eye(4))

        def branch(self, x):
            return x @ self.weight.t() / math.sqrt(x.size(0))

        def forward(self, x):
            found = [pool.submit(self.branch, x).result(TIMEOUT)]
            found.append(pool.submit(lambda: self.weight.sum()).result(TIMEOUT))
            thread = threading.Thread(target=lambda: found.append(self.branch(x)))
            thread.start()
            thread.join(TIMEOUT)
            return found

    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result(TIMEOUT)
        model, submit = FansOut(), ThreadPoolExecutor.submit
        code = torch.fx.symbolic_trace(model).code
        real = pool.submit(lambda: type(model.weight)).result(TIMEOUT)
    return code, real, ThreadPoolExecutor.submit is submit


@scenarios.as_on_stock()
def task_outlasts_the_trace_that_began_it():
    began, ended, futures = threading.Event(), threading.Event(), []

    def task():
        began.set()
        ended.wait(TIMEOUT)
        return torch.compile(Net(), backend="eager")(X).shape

    with ThreadPoolExecutor(1) as pool:
        in_a_trace(lambda: (futures.append(pool.submit(task)), began.wait(TIMEOUT)))
        ended.set()
        return futures[0].result(TIMEOUT)


HOLDERS = [
    work.symbolic_trace,
    make_fx_trace,
    work.aot_trace,
    backward_compile,
    work.export,
]


def held_for_a_while():
    holders = [holder for found, _ in shared_changes._held.values() for holder in found]
    return [holder for holder in holders if type(holder) is not str]


class Raising(Gate):
    def __init__(self, error):
        super().__init__()
        self.error = error

    def stop(self):
        self.reached = True
        raise self.error


def raising_leaves_nothing(holder, kind):
    gate = Raising(kind("in mid-trace"))
    try:
        holder(gate)()
    except BaseException:
        expect(gate.reached, "it failed before the gate")
    else:
        expect(False, "the exception was swallowed")
    expect(not held_for_a_while(), "a change is still held")
    expect_healthy()
    work.first_call()


def child_carries_on(holder):
    if not hasattr(os, "fork"):
        raise Skip("no fork")
    gate = Gate()
    tracing = start(holder(gate), gate)
    if not (child := os.fork()):
        signal.alarm(TIMEOUT)
        try:
            torch.fx.symbolic_trace(Net())
            work.first_call()
            expect(not held_for_a_while(), "the vanished thread's changes are still held")
            os._exit(0)
        finally:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
    gate.opened.set()
    tracing.result()
    expect(os.waitpid(child, 0)[1] == 0, "the child failed or hung")


for holder in HOLDERS:
    for kind in (ValueError, KeyboardInterrupt):
        name = f"{kind.__name__}_in_{holder.__name__}"
        scenarios.when_patched(name=name)(partial(raising_leaves_nothing, holder, kind))
    scenarios.when_patched(name=f"fork_during_{holder.__name__}")(partial(child_carries_on, holder))


@scenarios.when_patched()
def interrupt_at_any_call_while_patches_go_in():
    """Raises at each of the calls that this package makes before the traced code."""
    net = Net()
    trace_until = partial(
        interrupt_at_call,
        work=partial(torch.fx.symbolic_trace, net),
        into="fxtl_autopatch._",
        until="forward",
        also_ignoring=[AssertionError],  # torch asserts if it has no patcher yet
    )
    total, before = trace_until(-1), work.process_state()
    for limit in range(1, total + 1):
        trace_until(limit)
        expect(work.process_state() == before, f"an interrupt at call {limit} left a change")
        expect(not held_for_a_while(), f"an interrupt at call {limit} left a hold")
    Worker(partial(torch.fx.symbolic_trace, net)).result()


@scenarios.limit(f"compiled again|{NESTED}|{FOREIGN_TRACER}")
def imported_math_during_symbolic_trace() -> None:
    gate = Gate()

    def traced(x: Any) -> Any:  # defined here, so that this module's `sqrt` is wrapped
        gate.stop()
        return x

    during(gate, lambda: torch.fx.symbolic_trace(traced), warm(lambda t: t / sqrt(t.shape[-1])))
