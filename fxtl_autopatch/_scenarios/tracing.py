"""Races with FX: symbolic_trace, make_fx, and the traces inside every compile."""

import math
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from math import sqrt
from typing import Any

import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from . import work
from .harness import (
    TIMEOUT,
    Counting,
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
from .work import Net, X, expect_healthy, warm

Holder = Callable[[Gate], Work]


def beside(holder: Holder, bystander: Callable[[], Work], *, may_wait: bool = False) -> None:
    gate = Gate()
    during(gate, holder(gate), bystander(), may_wait=may_wait)
    expect_healthy()


def eager_module() -> Work:
    net = Net()
    wanted = net(X)

    def check() -> None:
        expect(same(net(X), wanted), "an eager module gave a wrong result")
        expect(type(net.linear.weight) is nn.Parameter, "a parameter was replaced by a Proxy")

    return check


def warm_module() -> Work:
    net = Net()
    net.linear.register_forward_hook(lambda module, inputs, output: output + 1)
    return warm(net)


def warm_math() -> Work:
    return warm(lambda t: t / math.sqrt(t.shape[-1]))


for _holder in (
    work.symbolic_trace,
    work.make_fx_trace,
    work.aot_trace,
    work.backward_compile,
    work.export,
):
    for _patch, _bystander in (
        ("fx_flag", warm),
        ("fx_patcher", eager_module),
        ("fx_patcher", warm_module),
    ):
        _name = f"{_bystander.__name__}_during_{_holder.__name__}"
        scenario(_patch, _name)(partial(beside, _holder, _bystander))
    scenario("fx_flag", f"first_call_during_{_holder.__name__}")(
        partial(beside, _holder, lambda: work.first_call, may_wait=True)
    )

scenario("fx_patcher", "warm_math_during_symbolic_trace")(
    partial(beside, work.symbolic_trace, warm_math)
)


@torch.fx.wrap  # type: ignore[untyped-decorator]
def leaf(x: Any) -> Any:
    return x.cos()


def uses_wrapped_functions(gate: Gate) -> Work:
    def function(x: Any) -> Any:
        gate.stop()
        return leaf(x) * sqrt(x.size(0)) * math.floor(x.size(1))

    return lambda: torch.fx.symbolic_trace(function)


@scenario("fx_patcher")
def overlapping_symbolic_traces() -> None:
    for traced in crossed(work.symbolic_trace, work.symbolic_trace):
        expect(targets(traced.graph) == ["linear", "drop", "relu"], "a graph came out wrong")
    expect_healthy()


@scenario("fx_patcher")
def overlapping_traces_of_wrapped_functions() -> None:
    originals = [leaf, sqrt, math.floor]
    for traced in crossed(uses_wrapped_functions, uses_wrapped_functions):
        called = [node.target for node in traced.graph.nodes]
        expect(all(f in called for f in originals), "a graph calls a wrapper, not the function")
    expect([leaf, sqrt, math.floor] == originals, "a wrapper was left in place")
    expect_healthy()


@scenario("fx_patcher")
def trace_resumes_during_compile() -> None:
    traced, _ = crossed(work.symbolic_trace, work.backend)
    expect(targets(traced.graph) == ["linear", "drop", "relu"], "the graph silently changed")
    expect_healthy()


@scenario("fx_patcher")
def warm_wrapped_function_during_compile() -> None:
    beside(work.aot_trace, lambda: warm(lambda t: leaf(t) + 1))


@scenario("fx_patcher")
def helper_thread_joins_the_trace() -> None:
    class Branching(nn.Module):  # type: ignore[misc]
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


@scenario("fx_flag")
def trace_waits_for_a_compiling_thread() -> None:
    torch.fx.symbolic_trace(lambda x: (start(work.first_call).result(), x + 1)[1])


def _flags() -> list[str]:
    names = ("is_compiling", "is_exporting")
    return [name for name in names if getattr(torch.compiler, name, bool)()]


def _flags_stay_false(holder: Holder) -> None:
    gate = Gate()
    seen = during(gate, holder(gate), _flags)[1]
    expect(not seen, f"an eager thread saw True from {' and '.join(seen)}")


scenario("is_compiling", "is_compiling_during_export")(partial(_flags_stay_false, work.export))
scenario("is_compiling", "is_compiling_during_compile")(partial(_flags_stay_false, work.backend))


@scenario("is_compiling")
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


@scenario("node_meta")
def stack_trace_crosses_threads() -> None:
    gate = Gate()

    def annotate() -> None:
        with torch.fx.traceback.preserve_node_meta():
            torch.fx.traceback.set_stack_trace(["the other thread's"])
            gate.stop()

    traced = during(gate, annotate, lambda: torch.fx.symbolic_trace(Net()))[1]
    expect(not any(n.stack_trace for n in traced.graph.nodes), "nodes have foreign stack traces")


@scenario("node_meta")
def warm_call_during_annotate() -> None:
    annotate = need(torch.fx.traceback, "annotate")
    beside(work.inside(lambda: annotate({"owner": "another thread"})), warm)


@scenario("node_meta")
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


@scenario("graph_modules")
def graph_module_built_during_compile() -> None:
    gate, counting = Gate(), Counting()
    graph = torch.fx.symbolic_trace(lambda x: x.sin()).graph

    def build() -> tuple[Any, Any]:
        return torch.fx.GraphModule(nn.Module(), graph), torch.fx.symbolic_trace(nn.ReLU())

    built, traced = during(gate, work.backend(gate), build)[1]
    expect("Lazy" not in str(type(traced).__mro__), "symbolic_trace made a lazy GraphModule")
    torch.compile(built, backend=counting)(X)
    expect(counting.runs, "the GraphModule silently stays eager under torch.compile")


@scenario("make_fx")
def overlapping_make_fx() -> None:
    proxy_tensor = sys.modules[make_fx.__module__]

    def tracing(table: dict[Any, Any]) -> Holder:
        def make(gate: Gate) -> Work:
            def function(x: Any) -> Any:
                tracer = proxy_tensor._CURRENT_MAKE_FX_TRACER
                gate.stop()
                expect(proxy_tensor._CURRENT_MAKE_FX_TRACER is tracer, "the tracer was swapped")
                return x.sin()

            return lambda: make_fx(function, decomposition_table=table)(X)

        return make

    a, b = crossed(tracing({}), tracing({torch.ops.aten.sin.default: torch.cos}))
    expect(targets(a.graph) == ["aten.sin.default"], "a graph followed another's decompositions")
    expect(targets(b.graph) == ["aten.cos.default"], "a graph's decompositions were ignored")
    expect_healthy()


@scenario("make_fx")
def make_fx_outlasts_aot_trace() -> None:
    traced = crossed(work.aot_trace, work.make_fx_trace)[1]
    expect(same(traced(X), X.sin()), "the graph came out wrong")
    expect_healthy()


@scenario("fake_kernel_context")
def overlapping_fake_kernels() -> None:
    def tracing(gate: Gate) -> Work:
        def positive(x: torch.Tensor) -> torch.Tensor:
            return x[x > 0]

        def fake(x: Any) -> Any:
            context = torch.library.get_ctx()
            gate.stop()
            expect(torch.library.get_ctx() is context, "a kernel got another thread's context")
            return x.new_empty(context.new_dynamic_size())

        op = torch.library.custom_op(f"fxtl::positive_{id(gate)}", mutates_args=())(positive)
        op.register_fake(fake)
        return lambda: make_fx(lambda x: op(x), tracing_mode="symbolic")(X)

    crossed(tracing, tracing)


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
    descend(64)
    expect(not any(seen.values()), "the engine's thread kept an earlier caller's state")


@scenario("nested_trace_note")
def nested_trace_is_explained() -> None:
    need(BaseException, "add_note")
    compiled = torch.compile(lambda t: t + 1, backend="eager")
    notes = None
    try:
        torch.fx.symbolic_trace(lambda x: compiled(x))
    except RuntimeError as error:
        notes = getattr(error, "__notes__", [])
    expect(notes is not None, "a real nested trace raised nothing")
    expect("threads are not the cause" in str(notes), "the error does not explain itself")
