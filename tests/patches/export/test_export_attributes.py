"""The races of export_attributes, its checks for harm and its known limits."""

import torch
from torch import nn

from fxtl_autopatch._patches.libraries.peft_requests.race import Layers
from fxtl_autopatch._races.harness import FOREIGN_TRACER, Gate, Skip, during, expect, same, start
from fxtl_autopatch._races.work import X
from patches.scenarios import Scenarios
from patches.shared.threads import at_own_gate, busy_thread, idle_thread

scenarios = Scenarios("export_attributes")


@scenarios.race(f"undone|arity mismatch|{FOREIGN_TRACER}")
def list_edited_during_an_export():
    """The first thread to edit it is new to torch, and the second is not. On torch 2.8 and 2.9,
    export raises when it finds that the list has grown."""
    if torch.__version__ < "2.5":
        raise Skip("this torch does not put attributes back")
    model = Layers()
    model.losses, model.best = [1], {"scores": [1]}
    exporting = at_own_gate(lambda: torch.export.export(model, (X,), strict=False))

    def edit():
        model.losses.append(2)
        model.best["scores"].append(2)

    gate = Gate()
    during(gate, exporting(gate), edit)
    gate, parked = Gate(), Gate()
    start(lambda: (model(X), parked.stop()), parked)
    during(gate, exporting(gate), edit)
    expect(model.losses == model.best["scores"] == [1, 2, 2], "an edit was undone")


@scenarios.race(f"AssertionError|undone|{FOREIGN_TRACER}")
def buffer_assigned_during_an_export():
    model, gate = Layers(), Gate()
    model.register_buffer("average", torch.zeros(1))
    exporting = at_own_gate(lambda: torch.export.export(model, (X,), strict=False))
    during(gate, exporting(gate), lambda: setattr(model, "average", torch.ones(1)))
    expect(model.average.item() == 1, "the assignment was undone")


class Extractor(nn.Module):
    """Its hooks refer to its dict, and to a list within another dict."""

    def __init__(self):
        super().__init__()
        self.layer, self.taps, self.nested = nn.Linear(4, 4), {}, {"last": [None]}
        taps, last = self.taps, self.nested["last"]
        self.layer.register_forward_hook(lambda _, __, output: taps.update(hidden=output))
        self.layer.register_forward_hook(lambda _, __, output: last.__setitem__(0, output))

    def forward(self, x):
        self.layer(x)
        return self.taps["hidden"] * 2 + self.nested["last"][0]


@scenarios.harmless()
def export_sees_what_hooks_store():
    if torch.__version__ < "2.10":
        raise Skip("this torch refuses a forward that stores tensors")
    for company in (idle_thread, busy_thread):
        company()
        model = Extractor()
        with torch.no_grad():
            wanted = model(X + 1), model(X)
        found = torch.export.export(model, (X,), strict=False).module()(X + 1)
        expect(same(found.detach(), wanted[0]), f"an old activation beside the {company.__name__}")


@scenarios.race("undone|arity mismatch")
def list_is_appended_to_by_a_call_that_began_before_an_export():
    if torch.__version__ < "2.5":
        raise Skip("this torch does not put attributes back")
    model, in_step, in_export = Layers(), Gate(), Gate()
    model.losses = []
    trainer = start(lambda: model.losses.append((model(X), in_step.stop())[1]), in_step)
    exporting = at_own_gate(lambda: torch.export.export(model, (X,), strict=False))
    during(in_export, exporting(in_export), lambda: (in_step.opened.set(), trainer.result()))
    expect(model.losses, "the append was undone")


class Tap(nn.Module):
    def __init__(self, store):
        super().__init__()
        self.store = store

    def forward(self, x):
        self.store.append(x * 10)
        return x


class Skips(nn.Module):
    """One list is both an attribute of a child and an entry of this module's dict."""

    def __init__(self):
        super().__init__()
        self.skips = {"encoder": []}
        self.tap = Tap(self.skips["encoder"])

    def forward(self, x):
        result = self.tap(x) + sum(self.skips["encoder"])
        self.skips["encoder"].clear()
        return result


@scenarios.harmless()
def export_sees_one_list_in_two_places():
    busy_thread()
    for strict in (False, True) if torch.__version__ >= "2.5" else (True,):  # as on stock
        found = torch.export.export(Skips(), (X,), strict=strict).module()(X)
        expect(same(found, X * 11), f"the graph lacks what the child stored, with {strict=}")


@scenarios.harmless()
def other_threads_see_one_list_in_two_places_during_an_export():
    model, gate = Layers(), Gate()
    model.skips = Skips()
    exporting = at_own_gate(lambda: torch.export.export(model, (X,), strict=False))
    found = during(gate, exporting(gate), lambda: model.skips(X))[1]
    expect(same(found, X * 11), "the list has become two lists")
