"""Races between compiles, and with the process-wide things that a compile saves and restores."""

import importlib
import random
import subprocess
import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import aot_module_simplified
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.utils.checkpoint import checkpoint

from . import work
from .harness import (
    TIMEOUT,
    Counting,
    Gate,
    Skip,
    Work,
    crossed,
    during,
    expect,
    need,
    same,
    scenario,
    start,
)
from .work import X, boxed, expect_healthy


@scenario("first_imports")
def two_threads_import_the_compiler() -> None:
    command = [sys.executable, "-m", f"{__package__}.cold"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=2 * TIMEOUT, check=False)
    expect(done.returncode == 0, done.stderr.strip().rpartition("\n")[2])


@scenario("metrics_context")
def metrics_context_is_not_shared() -> None:
    context, gate = need(torch._dynamo.utils, "get_metrics_context"), Gate()
    busy = during(gate, work.backend(gate), lambda: context().in_progress())[1]
    expect(not busy, "a thread's metrics go into another thread's compile")


@scenario("metrics_context")
def first_backward_during_compile() -> None:
    x, gate = X.clone().requires_grad_(), Gate()
    loss = torch.compile(lambda t: t.cos().sum(), backend="aot_eager")(x)
    during(gate, work.backend(gate), loss.backward, may_wait=True)
    expect(torch.allclose(x.grad, -X.sin()), "the gradient is wrong")
    expect_healthy()


@scenario("lazy_backward")
def shared_backward_is_compiled_once() -> None:
    gate = Gate()
    counting = Counting(gate)
    compiler = aot_autograd(
        fw_compiler=boxed, bw_compiler=lambda *args: make_boxed_func(counting(*args))
    )
    compiled = torch.compile(lambda t: t.sin().sum(), backend=compiler)
    a, b = (compiled(X.clone().requires_grad_()) for _ in range(2))
    during(gate, a.backward, b.backward, may_wait=True)
    expect(len(counting.graphs) == 1, "the backward graph was compiled twice")


@scenario("lazy_backward")
def warm_backward_during_compile() -> None:
    compiled, gate = torch.compile(lambda t: t.cos().sum(), backend="aot_eager"), Gate()

    def step() -> None:
        compiled(X.clone().requires_grad_()).backward()

    step()
    during(gate, work.backend(gate), step)


@scenario("duplicate_compiles")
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


@scenario("duplicate_compiles")
def waiting_thread_keeps_its_own_backend_and_mode() -> None:
    def function(t: Any) -> Any:
        return t.sin()

    gate, x = Gate(), X.clone().requires_grad_()
    first, second = Counting(gate), Counting()
    compiled = torch.compile(function, backend=first)
    workers = [
        start(lambda: compiled(x), gate),
        start(lambda: torch.compile(function, backend=second)(x)),
        start(torch.no_grad()(lambda: compiled(x))),
    ]
    gate.opened.set()
    modes = [worker.result().requires_grad for worker in workers]
    expect(modes == [True, True, False], "a thread ran a graph for another grad mode")
    expect((len(first.runs), len(second.runs)) == (2, 1), "a thread ran another backend's graph")


@scenario("inductor_lowering")
def compile_fx_calls_take_turns() -> None:
    from torch._inductor.compile_fx import compile_fx

    inside: list[Gate] = []

    def lowering(gate: Gate) -> Work:
        def first_pass(graph: object) -> None:
            inside.append(gate)
            gate.stop()
            expect(inside == [gate], "two threads were inside Inductor at once")
            inside.remove(gate)
            raise _Enough

        def lower() -> None:
            try:
                compile_fx(graph, [X], config_patches={"pre_grad_custom_pass": first_pass})
            except _Enough:
                pass

        graph = torch.fx.symbolic_trace(lambda x: (x @ x.T,))
        return lower

    crossed(lowering, lowering)


class _Enough(BaseException):
    """Ends a lowering before it needs a C++ compiler."""


@scenario("code_generation")
def first_runs_of_one_graph_overlap() -> None:
    gates: list[Gate] = []

    class Pausing(float):
        def __repr__(self) -> str:
            for gate in gates[-1:]:
                gate.stop()
            return "1.0"

    graph = torch.fx.Graph()
    added = graph.call_function(torch.add, (x := graph.placeholder("x"), Pausing(1)))
    tripled = graph.call_function(torch.mul, (x, 3))
    tripled.name = added.name  # as happens by chance when two threads fill one table of names
    graph.output(graph.call_function(torch.sub, (added, tripled)))
    module = _LazyGraphModule({}, graph)

    def first_run(gate: Gate) -> Work:
        def run() -> Any:
            gates.append(gate)
            return module(X)

        return run

    results = [*crossed(first_run, first_run), module(X)]
    expect(all(same(result, 1 - 2 * X) for result in results), "the graph's code is wrong")


@scenario("code_generation")
def subgraph_is_marked_during_its_first_run() -> None:
    gate, module = Gate(), _LazyGraphModule({}, torch.fx.symbolic_trace(lambda t: t + 1).graph)
    generate = module.real_recompile
    module.real_recompile = lambda: (generate(), gate.stop())  # type: ignore[func-returns-value]
    expect(same(during(gate, lambda: module(X), module.recompile)[0], X + 1), "a wrong result")


@scenario("shared_parameters")
def shared_layer_during_aot_trace() -> None:
    gate, layer, graph = Gate(), torch.nn.Linear(4, 4), torch.fx.Graph()
    output = graph.call_module("layer", (graph.placeholder("x"),))
    graph.output((graph.call_function(work.pausing(gate), (output,)),))
    module, expected = torch.fx.GraphModule({"layer": layer}, graph), layer(X)
    compiling = partial(aot_module_simplified, module, [X], fw_compiler=work.boxed)
    compiled, seen = during(gate, compiling, lambda: layer.weight)
    expect(seen is layer.weight, "a bystander got a fake parameter")
    expect(same(compiled(X)[0], expected.sin()), "the compiled graph is wrong")


@scenario("stream_registry")
def stream_table_is_not_shared() -> None:
    try:
        table = importlib.import_module("torch._dynamo.graph_bytecode_inputs")
    except ImportError:
        raise Skip("this torch has no stream registry") from None

    def calling(gate: Gate) -> Work:
        def call() -> None:  # what the code around a graph does, and then the graph
            stream = torch.Stream(device="cpu")
            table.store_user_object_weakrefs(stream)
            gate.stop()
            expect(table.get_external_object_by_index(0) is stream, "a graph got another's stream")

        return call

    crossed(calling, calling)


def _draws_do_not_repeat(draw: Work, holder: Callable[[Gate], Work]) -> None:
    gate = Gate()
    first = during(gate, holder(gate), draw)[1]
    expect(first != draw(), "the same numbers were drawn twice")


for _kind, _draw in (("torch", lambda: torch.rand(4).tolist()), ("python", random.random)):
    for _holder in (work.backend, work.aot_trace):
        scenario("random_state", f"{_kind}_draws_during_{_holder.__name__}")(
            partial(_draws_do_not_repeat, _draw, _holder)
        )


@scenario("random_state")
def seed_survives_compile() -> None:
    def seed() -> None:
        torch.manual_seed(7)
        random.seed(7)

    seed()
    gate, wanted = Gate(), (torch.rand(1).item(), random.random())
    during(gate, work.backend(gate), seed)
    expect((torch.rand(1).item(), random.random()) == wanted, "the seed was lost")


@scenario("random_state")
def compile_ends_inside_checkpoint() -> None:
    gate = Gate()
    compiling = start(work.backend(gate), gate)

    def layer(t: Any) -> Any:
        gate.opened.set()
        compiling.result()
        return torch.nn.functional.dropout(t, 0.5)

    torch.rand(4)
    x = torch.ones(1000, requires_grad=True)
    y = checkpoint(layer, x, use_reentrant=False)
    y.sum().backward()
    expect(torch.equal(x.grad, y), "backward used another dropout mask than forward")


@scenario("random_state")
def cuda_generator_can_be_set_during_compile() -> None:
    gate = Gate()

    def stop_if_replaced(x: Any) -> Any:
        if torch.cuda.set_rng_state is not real:
            gate.stop()
        return x.sin()

    def real(state: object) -> object:  # no GPU is needed to see whether the call arrives
        return state

    torch.cuda.set_rng_state = real
    inner = torch.compiler.allow_in_graph(stop_if_replaced)
    compiled = torch.compile(lambda t: inner(t), backend="aot_eager")
    got = during(gate, lambda: compiled(X), lambda: torch.cuda.set_rng_state("state"))[1]
    expect(got == "state", "torch.cuda.set_rng_state did nothing")


def _setting_survives(holder: Callable[[Gate], Work], change: Work, in_force: Work) -> None:
    gate = Gate()
    during(gate, holder(gate), change)
    expect(in_force(), "the setting was undone when the compile ended")


_SETTINGS: dict[str, tuple[Work, Work]] = {
    "matmul_precision": (
        lambda: torch.set_float32_matmul_precision("high"),
        lambda: torch.backends.cuda.matmul.allow_tf32,
    ),
    "default_dtype": (
        lambda: torch.set_default_dtype(torch.float64),
        lambda: torch.get_default_dtype() == torch.float64,
    ),
    "determinism": (
        lambda: torch.use_deterministic_algorithms(True),
        torch.are_deterministic_algorithms_enabled,
    ),
    "warnings_filter": (
        lambda: warnings.simplefilter("error", BytesWarning),
        lambda: ("error", None, BytesWarning, None, 0) in warnings.filters,
    ),
}
for _name, _setting in _SETTINGS.items():
    scenario("global_settings", f"{_name}_set_during_compile")(
        partial(_setting_survives, work.aot_trace, *_setting)
    )


@scenario("global_settings")
def graph_follows_a_setting_changed_in_mid_compile() -> None:
    gate = Gate()
    compiled = torch.compile(lambda t: (t + 1, torch.get_default_dtype()), backend=Counting(gate))
    during(gate, lambda: compiled(X), lambda: torch.set_default_dtype(torch.float64))
    expect(compiled(X)[1] == torch.float64, "the graph has the old default dtype in it")
