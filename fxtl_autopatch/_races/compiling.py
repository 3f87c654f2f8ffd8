"""Races between compiles, and with the process-wide things that a compile saves and restores."""

import importlib
import subprocess
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import aot_module_simplified
from torch.fx._lazy_graph_module import _LazyGraphModule

from . import work
from .harness import (
    METRICS,
    TIMEOUT,
    Counting,
    Enough,
    Fault,
    Gate,
    Skip,
    Work,
    Worker,
    crossed,
    during,
    expect,
    need,
    same,
    scenario,
    start,
    wait,
)
from .work import X, boxed


def in_a_new_interpreter(*arguments: str) -> None:
    command = [sys.executable, "-m", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=2 * TIMEOUT, check=False)
    expect(done.returncode == 0, done.stderr.strip().rpartition("\n")[2])


@scenario("first_imports", "partially initialized|deadlock detected")
def two_threads_import_the_compiler() -> None:
    in_a_new_interpreter(f"{__package__}.cold")


@scenario("late_compiles", "after (interpreter )?shutdown")
def compile_after_the_main_thread_has_returned() -> None:
    in_a_new_interpreter(f"{__package__}.late")


@scenario("metrics_context", "another thread's compile")
def metrics_context_is_not_shared() -> None:
    context, gate = need(torch._dynamo.utils, "get_metrics_context"), Gate()
    busy = during(gate, work.backend(gate), lambda: context().in_progress())[1]
    expect(not busy, "a thread's metrics go into another thread's compile")


@scenario("lazy_backward", f"compiled twice|{METRICS}")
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


@scenario("inductor_lowering", "inside Inductor at once")
def compile_fx_calls_take_turns() -> None:
    from torch._inductor.compile_fx import compile_fx

    inside: list[Gate] = []

    def lowering(gate: Gate) -> Work:
        def first_pass(graph: object) -> None:
            inside.append(gate)
            gate.stop()
            expect(inside == [gate], "two threads were inside Inductor at once")
            inside.remove(gate)
            raise Enough

        def lower() -> None:
            try:
                compile_fx(graph, [X], config_patches={"pre_grad_custom_pass": first_pass})
            except Enough:
                pass

        graph = torch.fx.symbolic_trace(lambda x: (x @ x.T,))
        return lower

    crossed(lowering, lowering)


@scenario("code_generation", "code is wrong")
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


@scenario("shared_parameters", "fake parameter")
def shared_layer_during_aot_trace() -> None:
    gate, layer, graph = Gate(), torch.nn.Linear(4, 4), torch.fx.Graph()
    output = graph.call_module("layer", (graph.placeholder("x"),))
    graph.output((graph.call_function(work.pausing(gate), (output,)),))
    module, expected = torch.fx.GraphModule({"layer": layer}, graph), layer(X)
    compiling = partial(aot_module_simplified, module, [X], fw_compiler=work.boxed)
    compiled, seen = during(gate, compiling, lambda: layer.weight)
    expect(seen is layer.weight, "a bystander got a fake parameter")
    expect(same(compiled(X)[0], expected.sin()), "the compiled graph is wrong")


@scenario("stream_registry", "another's stream")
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


def draws_do_not_repeat(draw: Work, holder: Callable[[Gate], Work]) -> None:
    gate = Gate()
    first = during(gate, holder(gate), draw)[1]
    expect(first != draw(), "the same numbers were drawn twice")


def setting_survives(holder: Callable[[Gate], Work], change: Work, in_force: Work) -> None:
    gate = Gate()
    during(gate, holder(gate), change)
    expect(in_force(), "the setting was undone when the compile ended")


@scenario("random_state", "drawn twice")
def torch_draws_during_backend() -> None:
    draws_do_not_repeat(lambda: torch.rand(4).tolist(), work.backend)


@scenario("global_settings", "was undone|mix of the legacy and new")
def matmul_precision_set_during_compile() -> None:
    change = partial(torch.set_float32_matmul_precision, "high")
    setting_survives(work.aot_trace, change, lambda: torch.backends.cuda.matmul.allow_tf32)


@scenario("cudagraph_tables", "no tables")
def cudagraph_tables_in_a_worker() -> None:
    trees = importlib.import_module("torch._inductor.cudagraph_trees")
    try:
        Worker(lambda: trees.get_manager(0, create_if_none_exists=False)).result()
    except AssertionError:
        raise Fault("a worker has no tables of CUDA graphs") from None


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
