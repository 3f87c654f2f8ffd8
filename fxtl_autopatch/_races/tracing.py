"""Races with FX: symbolic_trace, make_fx, and the traces inside every compile."""

import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import checkpoint

from . import work
from .harness import (
    FOREIGN_TRACER,
    NESTED,
    TIMEOUT,
    Counting,
    Gate,
    Work,
    Worker,
    crossed,
    during,
    expect,
    need,
    same,
    scenario,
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


def _flags() -> list[str]:
    names = ("is_compiling", "is_exporting")
    return [name for name in names if getattr(torch.compiler, name, bool)()]


def flags_stay_false(holder: Holder) -> None:
    gate = Gate()
    seen = during(gate, holder(gate), _flags)[1]
    expect(not seen, f"an eager thread saw True from {' and '.join(seen)}")


@scenario("node_meta", "foreign stack traces")
def stack_trace_crosses_threads() -> None:
    gate = Gate()

    def annotate() -> None:
        with torch.fx.traceback.preserve_node_meta():
            torch.fx.traceback.set_stack_trace(["the other thread's"])
            gate.stop()

    traced = during(gate, annotate, lambda: torch.fx.symbolic_trace(Net()))[1]
    expect(not any(n.stack_trace for n in traced.graph.nodes), "nodes have foreign stack traces")


@scenario("graph_modules", "lazy GraphModule")
def graph_module_built_during_compile() -> None:
    gate, counting = Gate(), Counting()
    graph = torch.fx.symbolic_trace(lambda x: x.sin()).graph

    def build() -> tuple[Any, Any]:
        return torch.fx.GraphModule(nn.Module(), graph), torch.fx.symbolic_trace(nn.ReLU())

    built, traced = during(gate, work.backend(gate), build)[1]
    expect("Lazy" not in str(type(traced).__mro__), "symbolic_trace made a lazy GraphModule")
    torch.compile(built, backend=counting)(X)
    expect(counting.runs, "the GraphModule silently stays eager under torch.compile")


@scenario("make_fx", "tracer was swapped")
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


@scenario("fake_kernel_context", "another thread's context")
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


@scenario("traced_imports")
def imports_in_a_compiled_function() -> None:
    def importing(x: Any) -> Any:
        from torch.compiler import is_compiling
        from torch.fx.traceback import has_preserved_node_meta  # noqa: F401

        return x + is_compiling()

    expect(
        same(torch.compile(importing, backend="eager", fullgraph=True)(X), X + 1), "it ran eagerly"
    )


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


@scenario("thread_tracking")
def task_sees_its_submitters_block() -> None:
    def look() -> object:
        return checkpoint._enable_checkpoint_early_stop

    def submit() -> object:
        with checkpoint.set_checkpoint_early_stop(False):
            return pool.submit(look).result(TIMEOUT)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result(TIMEOUT)
        expect(Worker(submit).result() is False, "a task lost its submitter's block")


@scenario("nested_trace_note", "does not explain")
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


@scenario("fx_patcher", FOREIGN_TRACER)
def eager_module_during_symbolic_trace() -> None:
    beside(work.symbolic_trace, eager_module)


@scenario("fx_flag", NESTED)
def warm_during_symbolic_trace() -> None:
    beside(work.symbolic_trace, warm)


@scenario("is_compiling", "saw True")
def is_compiling_during_export() -> None:
    flags_stay_false(work.export)


@scenario("jit_trace", "lost a submodule")
def overlapping_jit_traces() -> None:
    trace = need(torch.jit, "trace")

    def tracing(gate: Gate) -> Work:
        net = Net(gate)
        return lambda: str(trace(net, X, check_trace=False).graph)

    whole = all(graph.count("CallMethod") == 2 for graph in crossed(tracing, tracing))
    expect(whole, "a trace lost a submodule")
    expect(torch.jit._trace._trace_module_map is None, "the map of modules was left set")
