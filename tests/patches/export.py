"""Further races with torch.export."""

import io
import math
import threading
from typing import Any
from unittest import mock

import torch
from patches.more_work import LOST_PATCHER
from torch._export.serde.serialize import GraphModuleDeserializer

from fxtl_autopatch._patches.export.export_builtins.race import overrides_builtins
from fxtl_autopatch._patches.export.export_cache_reset.race import Plain, export_strictly
from fxtl_autopatch._patches.export.export_decompositions.race import decomposing
from fxtl_autopatch._races import work
from fxtl_autopatch._races.harness import (
    NESTED,
    Counting,
    Gate,
    Worker,
    crossed,
    during,
    expect,
    same,
    scenario,
    start,
    targets,
    wait,
)
from fxtl_autopatch._races.work import Net, X, expect_healthy, warm


@scenario("export_state", "left changed: is_compiling|Guard failed on the same frame")
def export_outlasts_compile() -> None:
    crossed(work.backend, work.export)
    expect_healthy()


@scenario("export_state", "left changed: is_compiling")
def strict_export_during_compile() -> None:
    gate, net = Gate(), Net()
    strict = lambda: torch.export.export(net, (X,), strict=True)  # noqa: E731
    program = during(gate, work.backend(gate), strict, may_wait=True)[1]
    expect(same(program.module()(X), net(X)), "the exported program is wrong")
    expect_healthy()


@scenario("export_state", "_CURRENT_DESERIALIZER is already set|in deserialize")
def overlapping_loads() -> None:
    net, saved, gate = Net(), io.BytesIO(), Gate()
    torch.export.save(torch.export.export(net, (X,), strict=False), saved)
    stock = GraphModuleDeserializer.deserialize_graph

    def paused(*args: Any) -> Any:
        gate.stop()
        return stock(*args)

    def load() -> Any:
        return torch.export.load(io.BytesIO(saved.getvalue()))

    with mock.patch.object(GraphModuleDeserializer, "deserialize_graph", paused):
        programs = during(gate, load, load)
    expect(all(same(p.module()(X), net(X)) for p in programs), "a loaded program is wrong")


@scenario("export_state", "FakeTensor reducer")
def overlapping_saves() -> None:
    net, gate, stock = Net(), Gate(), torch.save
    program = torch.export.export(net, (X,), strict=False)

    def paused(*args: Any, **kwargs: Any) -> Any:
        gate.stop()
        return stock(*args, **kwargs)

    def save() -> bytes:
        torch.export.save(program, saved := io.BytesIO())
        return saved.getvalue()

    with mock.patch.object(torch, "save", paused):
        files = during(gate, save, save)
    programs = [torch.export.load(io.BytesIO(file)) for file in files]
    expect(all(same(p.module()(X), net(X)) for p in programs), "a saved program is wrong")


@scenario("export_state", "beside a compile")
def strict_export_builds_guards_in_its_turn() -> None:
    manager, turns = torch._dynamo.guards.CheckFunctionManager, []
    build = manager.compile_check_fn

    def watched(*args: Any, **kwargs: Any) -> Any:
        turns.append(torch._dynamo.convert_frame.compile_lock._is_owned())
        return build(*args, **kwargs)

    manager.compile_check_fn = watched
    Worker(export_strictly).result()
    expect(turns and all(turns), "guards, which share a namespace, were built beside a compile")


@scenario("(unharmed)")
def strict_exports_use_up_no_limit() -> None:
    """On stock each export empties the cache. Patched it is kept, and must not fill up."""
    torch._dynamo.config.cache_size_limit = torch._dynamo.config.accumulated_cache_size_limit = 2
    counting = Counting()
    compiled = torch.compile(Plain(), backend=counting, dynamic=False)
    compiled(X)
    Worker(lambda: export_strictly(3)).result()
    compiled(X[0])
    expect((len(counting.graphs), len(counting.runs)) == (2, 2), "a call silently ran eagerly")


@scenario("export_cache_reset", "thrown away|died with status -11")
def strict_export_during_first_call() -> None:
    gate = Gate()
    counting = Counting(gate)
    compiled = torch.compile(Plain(), backend=counting)
    exported = threading.Event()
    # The code is kept only for a thread that is still alive.
    first = start(lambda: (compiled(X), wait(exported), compiled(X)), gate)
    second = start(export_strictly)
    gate.opened.set()
    second.result()
    exported.set()
    first.result()
    expect((len(counting.graphs), len(counting.runs)) == (1, 2), "the graph was thrown away")


@scenario("export_cache_reset", "being freed")
def strict_export_while_another_clears_the_cache() -> None:
    gate, eval_frame = Gate(), torch._dynamo.eval_frame
    clear = eval_frame.reset_code

    def clear_slowly(code: Any) -> None:
        gate.stop()
        clear(code)

    def export() -> None:
        torch._dynamo.export(Plain())(X)

    eval_frame.reset_code = clear_slowly
    first, second = start(export, gate), start(export)
    gate.opened.set()
    first.result(), second.result()
    expect(second.waited, "it used a cache that was being freed")


@scenario("export_builtins", f"{NESTED}|compiled again|ran eagerly")
def warm_math_during_export() -> None:
    overrides_builtins()
    gate = Gate()
    during(gate, work.export(gate), warm(lambda t: t * math.pow(t.shape[-1], 2)))


@scenario("export_builtins", f"{NESTED}|empty mode stack|mixed up|_tensor_min_max")
def export_ends_during_a_compile_of_max() -> None:
    overrides_builtins()

    def function(t):
        return max(t[0, 0], 3 * t[0, 0]) * min(t.shape[0], 9) * max([t.shape[1], 1])

    def compiling(gate):
        compiled = torch.compile(function, backend=Counting(gate), fullgraph=True, dynamic=True)
        return lambda: compiled(X)

    expect(crossed(work.export, compiling)[1] == 24, "max and min were mixed up")
    expect_healthy()


@scenario("export_decompositions", f"left changed|{LOST_PATCHER}")
def overlapping_run_decompositions() -> None:
    kernels = dict(torch.ops.aten.linear.default.py_kernels)
    for program in crossed(decomposing, decomposing):
        expect("aten.linear.default" in targets(program.graph), "linear was not kept whole")
    expect(torch.ops.aten.linear.default.py_kernels == kernels, "a kernel table was left changed")
    expect_healthy()
