"""Further races with FX: symbolic_trace, make_fx, and the traces inside every compile."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from math import sqrt
from typing import Any

import torch
from patches.more_work import LOST_PATCHER, backward_compile, make_fx_trace
from torch import nn

from fxtl_autopatch._patches.tracing.fx_patcher.race import eager_module
from fxtl_autopatch._patches.tracing.is_compiling.race import flags_stay_false
from fxtl_autopatch._races import work
from fxtl_autopatch._races.bystanders import beside
from fxtl_autopatch._races.harness import (
    FOREIGN_TRACER,
    NESTED,
    SCENARIOS,
    TIMEOUT,
    Gate,
    Work,
    crossed,
    during,
    expect,
    need,
    same,
    scenario,
    start,
    targets,
)
from fxtl_autopatch._races.work import Net, X, expect_healthy, warm


def warm_module() -> Work:
    net = Net()
    net.linear.register_forward_hook(lambda module, inputs, output: output + 1)
    return warm(net)


def warm_math() -> Work:
    return warm(lambda t: t / math.sqrt(t.shape[-1]))


_CRASHES = f"{NESTED}|{FOREIGN_TRACER}|ran eagerly|compiled again"
for _holder in (
    work.symbolic_trace,
    make_fx_trace,
    work.aot_trace,
    backward_compile,
    work.export,
):
    for _patch, _bystander in (
        ("fx_flag", warm),
        ("(unharmed)", eager_module),  # on stock, only `symbolic_trace` catches an eager module
        ("fx_patcher", warm_module),
    ):
        _name = f"{_bystander.__name__}_during_{_holder.__name__}"
        if _name not in SCENARIOS:
            _fault = _CRASHES * (_patch != "(unharmed)")
            scenario(_patch, _fault, name=_name)(partial(beside, _holder, _bystander))
    # Dynamo may also compile the other thread's tracer, and meet its logging.
    scenario(
        "fx_flag", f"{_CRASHES}|logging.Logger method", name=f"first_call_during_{_holder.__name__}"
    )(partial(beside, _holder, lambda: work.first_call, may_wait=True))


scenario("fx_patcher", _CRASHES, name="warm_math_during_symbolic_trace")(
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


@scenario("fx_patcher", FOREIGN_TRACER)
def overlapping_symbolic_traces() -> None:
    for traced in crossed(work.symbolic_trace, work.symbolic_trace):
        expect(targets(traced.graph) == ["linear", "drop", "relu"], "a graph came out wrong")
    expect_healthy()


@scenario("fx_patcher", f"not Proxy|{LOST_PATCHER}")
def overlapping_traces_of_wrapped_functions() -> None:
    originals = [leaf, sqrt, math.floor]
    for traced in crossed(uses_wrapped_functions, uses_wrapped_functions):
        called = [node.target for node in traced.graph.nodes]
        expect(all(f in called for f in originals), "a graph calls a wrapper, not the function")
    expect([leaf, sqrt, math.floor] == originals, "a wrapper was left in place")
    expect_healthy()


@scenario("fx_patcher", f"{NESTED}|silently changed|{FOREIGN_TRACER}")
def trace_resumes_during_compile() -> None:
    traced, _ = crossed(work.symbolic_trace, work.backend)
    expect(targets(traced.graph) == ["linear", "drop", "relu"], "the graph silently changed")
    expect_healthy()


@scenario("fx_patcher", f"{NESTED}|compiled again")
def warm_wrapped_function_during_compile() -> None:
    beside(work.aot_trace, lambda: warm(lambda t: leaf(t) + 1))


@scenario("(unharmed)")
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


@scenario("fx_flag", FOREIGN_TRACER)
def trace_waits_for_a_compiling_thread() -> None:
    torch.fx.symbolic_trace(lambda x: (start(work.first_call).result(), x + 1)[1])


scenario("is_compiling", "saw True", name="is_compiling_during_compile")(
    partial(flags_stay_false, work.backend)
)


@scenario("is_compiling", "drifted")
def optimizer_during_compile() -> None:
    def train() -> Any:
        weight = nn.Parameter(torch.arange(4.0))
        for name in ("Adam", "ASGD", "NAdam", "RAdam"):
            for foreach in (False, True):
                weight.grad = weight.detach() + 1
                getattr(torch.optim, name)([weight], lr=0.1, foreach=foreach).step()
        return weight.detach()

    gate, wanted = Gate(), train()
    expect(same(during(gate, work.backend(gate), train)[1], wanted), "the optimizers drifted")


@scenario("node_meta", "compiled again")
def warm_call_during_annotate() -> None:
    annotate = need(torch.fx.traceback, "annotate")
    beside(work.inside(lambda: annotate({"owner": "another thread"})), warm)


@scenario("node_meta", "left behind")
def interpreter_outlasts_aot_trace() -> None:
    def interpret(gate: Gate) -> Work:
        graph = torch.fx.Graph()
        node = graph.call_function(work.pausing(gate), (graph.placeholder("x"),))
        node.meta["val"] = X
        graph.output(node)
        return lambda: torch.fx.Interpreter(torch.fx.GraphModule(nn.Module(), graph)).run(X)

    crossed(work.aot_trace, interpret)
    left = torch.fx.traceback.get_current_meta()
    expect(not left, f"node metadata was left behind: {sorted(left)}")


@scenario("make_fx", f"left changed: nn.Module|{LOST_PATCHER}")
def make_fx_outlasts_aot_trace() -> None:
    traced = crossed(work.aot_trace, make_fx_trace)[1]
    expect(same(traced(X), X.sin()), "the graph came out wrong")
    expect_healthy()


@scenario("traced_imports", f"{NESTED}|Unsupported")
def import_of_math_compiled_beside_a_trace() -> None:
    def importing(x):
        import math

        return x * math.pi

    gate, compiled = Gate(), torch.compile(importing, backend="eager", fullgraph=True)
    _, got = during(gate, work.symbolic_trace(gate), lambda: compiled(X))
    expect(same(got, X * 3.141592653589793), "a wrong result")
