"""Races with torch.export."""

import io
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch._export.serde.serialize import GraphModuleDeserializer
from torch.fx.experimental.proxy_tensor import make_fx

from . import work
from .harness import (
    Counting,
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
    targets,
)
from .work import Net, X, expect_healthy, warm


@scenario("export_state")
def overlapping_exports() -> None:
    wanted = targets(torch.export.export(Net(), (X,), strict=False).graph)
    for program in crossed(work.export, work.export):
        expect(targets(program.graph) == wanted, "a graph came out wrong")
    expect_healthy()


@scenario("export_state")
def export_outlasts_compile() -> None:
    crossed(work.backend, work.export)
    expect_healthy()


@scenario("export_state")
def strict_export_during_compile() -> None:
    gate, net = Gate(), Net()
    strict = lambda: torch.export.export(net, (X,), strict=True)  # noqa: E731
    program = during(gate, work.backend(gate), strict, may_wait=True)[1]
    expect(same(program.module()(X), net(X)), "the exported program is wrong")
    expect_healthy()


@scenario("export_state")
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


@scenario("export_state")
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


class _Plain(nn.Module):  # type: ignore[misc]
    def forward(self, x: Any) -> Any:
        return x.sin()


def _export_strictly(times: int = 1) -> None:
    for _ in range(times):
        expect(same(torch.export.export(_Plain(), (X,), strict=True).module()(X), X.sin()), "wrong")


@scenario("export_state")
def strict_export_builds_guards_in_its_turn() -> None:
    manager, turns = torch._dynamo.guards.CheckFunctionManager, []
    build = manager.compile_check_fn

    def watched(*args: Any, **kwargs: Any) -> Any:
        turns.append(torch._dynamo.convert_frame.compile_lock._is_owned())
        return build(*args, **kwargs)

    manager.compile_check_fn = watched
    Worker(_export_strictly).result()
    expect(turns and all(turns), "guards, which share a namespace, were built beside a compile")


@scenario("export_cache_reset")
def warm_call_after_strict_export() -> None:
    call = warm(_Plain())
    Worker(_export_strictly).result()
    call()


@scenario("export_cache_reset")
def strict_exports_use_up_no_limit() -> None:
    torch._dynamo.config.cache_size_limit = torch._dynamo.config.accumulated_cache_size_limit = 2
    counting = Counting()
    compiled = torch.compile(_Plain(), backend=counting, dynamic=False)
    compiled(X)
    Worker(lambda: _export_strictly(3)).result()
    compiled(X[0])
    expect((len(counting.graphs), len(counting.runs)) == (2, 2), "a call silently ran eagerly")


@scenario("export_cache_reset")
def strict_export_during_first_call() -> None:
    gate = Gate()
    counting = Counting(gate)
    compiled = torch.compile(_Plain(), backend=counting)
    during(gate, lambda: compiled(X), _export_strictly, may_wait=True)
    compiled(X)
    expect((len(counting.graphs), len(counting.runs)) == (1, 2), "the graph was thrown away")


@scenario("export_cache_reset")
def strict_export_while_another_clears_the_cache() -> None:
    gate, eval_frame = Gate(), torch._dynamo.eval_frame
    clear = eval_frame.reset_code

    def clear_slowly(code: Any) -> None:
        gate.stop()
        clear(code)

    def export() -> None:
        torch._dynamo.export(_Plain())(X)

    eval_frame.reset_code = clear_slowly
    first, second = start(export, gate), start(export)
    gate.opened.set()
    first.result(), second.result()
    expect(second.waited, "it used a cache that was being freed")


def _overrides_builtins() -> Any:
    return need(sys.modules["torch._export.non_strict_utils"], "_override_builtin_ops")


@scenario("export_builtins")
def builtins_during_export() -> None:
    _overrides_builtins()
    gate = Gate()

    class Largest(nn.Module):  # type: ignore[misc]
        def forward(self, x: Any) -> Any:
            gate.stop()
            return max(x, x.sin())  # needs export's own max

    def look() -> object:
        return repr(math.pow(2, 3)), max([torch.tensor(1), 2]), sys.version_info >= (3, 11) and max

    wanted = look()
    seen = during(gate, lambda: torch.export.export(Largest(), (X,), strict=False), look)[1]
    expect(repr(seen) == repr(wanted), f"a bystander's math.pow and max gave {seen}")
    expect_healthy()


@scenario("export_builtins")
def warm_math_during_export() -> None:
    _overrides_builtins()
    if sys.version_info < (3, 11):
        raise Skip("a limit on Python 3.10")
    gate = Gate()
    during(gate, work.export(gate), warm(lambda t: t * math.pow(max(t.shape[-1], 1), 2)))


@scenario("export_backend_flags")
def backend_flags_after_overlapping_exports() -> None:
    @contextmanager
    def switched_off() -> Iterator[None]:  # alone, so that other faults of export do not hide it
        with sys.modules["torch.export._trace"]._ignore_backend_decomps():
            yield
            expect(not torch.backends.mkldnn.enabled, "oneDNN came back on in mid-export")

    crossed(work.inside(switched_off), work.inside(switched_off))
    expect_healthy()


def _decomposing(gate: Gate) -> Work:
    """Keeps `linear` whole, and stops while it lowers `relu`."""
    need(sys.modules["torch.export.exported_program"], "_override_composite_implicit_decomp")
    program = torch.export.export(Net(), (X,), strict=False)
    return lambda: program.run_decompositions({torch.ops.aten.relu.default: work.pausing(gate)})


@scenario("export_decompositions")
def make_fx_during_run_decompositions() -> None:
    def lowered() -> list[str]:
        linear = lambda x: torch.nn.functional.linear(x, x)  # noqa: E731
        return targets(make_fx(linear, tracing_mode="symbolic")(X).graph)

    gate, wanted = Gate(), lowered()
    got = during(gate, _decomposing(gate), lowered)[1]
    expect(got == wanted, f"a bystander's graph was lowered to {got}")


@scenario("export_decompositions")
def overlapping_run_decompositions() -> None:
    kernels = dict(torch.ops.aten.linear.default.py_kernels)
    for program in crossed(_decomposing, _decomposing):
        expect("aten.linear.default" in targets(program.graph), "linear was not kept whole")
    expect(torch.ops.aten.linear.default.py_kernels == kernels, "a kernel table was left changed")
    expect_healthy()
