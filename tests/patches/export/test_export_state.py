"""The races of export_state, its checks for harm and its known limits."""

import io
from typing import Any
from unittest import mock

import torch
from torch._export.serde.serialize import GraphModuleDeserializer

from fxtl_autopatch._patches.export.export_cache_reset.race import export_strictly
from fxtl_autopatch._races import work
from fxtl_autopatch._races.harness import Gate, Skip, Worker, crossed, during, expect, same
from fxtl_autopatch._races.ranks import module
from fxtl_autopatch._races.work import Net, X, expect_healthy
from patches.scenarios import Scenarios

scenarios = Scenarios("export_state")


@scenarios.race("left changed: is_compiling|Guard failed on the same frame")
def export_outlasts_compile() -> None:
    crossed(work.backend, work.export)
    expect_healthy()


@scenarios.race("left changed: is_compiling")
def strict_export_during_compile() -> None:
    gate, net = Gate(), Net()
    strict = lambda: torch.export.export(net, (X,), strict=True)  # noqa: E731
    program = during(gate, work.backend(gate), strict, may_wait=True)[1]
    expect(same(program.module()(X), net(X)), "the exported program is wrong")
    expect_healthy()


@scenarios.race("_CURRENT_DESERIALIZER is already set|in deserialize")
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


@scenarios.race("FakeTensor reducer")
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


@scenarios.race("beside a compile")
def strict_export_builds_guards_in_its_turn() -> None:
    manager, turns = torch._dynamo.guards.CheckFunctionManager, []
    build = manager.compile_check_fn

    def watched(*args: Any, **kwargs: Any) -> Any:
        turns.append(torch._dynamo.convert_frame.compile_lock._is_owned())
        return build(*args, **kwargs)

    manager.compile_check_fn = watched
    Worker(export_strictly).result()
    expect(turns and all(turns), "guards, which share a namespace, were built beside a compile")


class Branching(torch.nn.Module):
    """Its export needs a real value, which a draft reports as a failure."""

    def forward(self, x):
        return x.sin() if x.long().sum().item() > 0 else x.cos()


@scenarios.race("reports have")
def overlapping_drafts_keep_their_reports():
    drafts, gate = module("torch.export._draft_export"), Gate()

    def failures():
        result = drafts.draft_export(Branching(), (X,))
        return len((result[1] if isinstance(result, tuple) else result._report).failures)

    def export(*args, stock=drafts._export, **kwargs):
        gate.stop()
        return stock(*args, **kwargs)

    alone, drafts._export = failures(), export
    if not alone:
        raise Skip("this torch reports no failure here")
    found = during(gate, failures, failures, may_wait=True)
    expect(found == (alone, alone), f"the reports have {found} failures, not {alone}")
