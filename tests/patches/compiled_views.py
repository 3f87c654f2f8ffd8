"""Compiled code on a model whose weights some thread has swapped."""

from functools import partial
from itertools import product

import torch
from torch import nn
from torch.func import functional_call

from fxtl_autopatch._races.harness import Gate, during, expect, same, scenario, start
from fxtl_autopatch._races.work import Net, X


class Tally(nn.Module):
    """Its compiled forward assigns attributes in both ways, and depends on a setting."""

    def __init__(self):
        super().__init__()
        self.total, self.gain = torch.zeros(()), 1
        self.spare = nn.Parameter(torch.ones(1))

    def forward(self, x):
        self.total = self.total + 1
        self.__dict__["last"] = x * self.gain
        return self.total * self.gain


def swapping(model, gate):
    """A `functional_call` that stays at the gate. It swaps a tensor that no forward reads."""
    holder = nn.ModuleDict({"model": model})
    holder.forward = gate.stop
    return lambda: functional_call(holder, {"model.spare": nn.Parameter(torch.ones(1))}, ())


@scenario("(unharmed)")
def compiled_assignments_and_guards_beside_a_swap_of_the_same_model():
    model, gate = Tally(), Gate()
    compiled = torch.compile(model, backend="eager")
    compiled(X), compiled(X)

    def bystander():
        found = [compiled(X).item(), compiled(X).item()]
        model.gain = 10
        return [*found, compiled(X).item(), model.total.item(), same(model.last, X * 10)]

    found = during(gate, swapping(model, gate), bystander)[1]
    expect(found == [3, 4, 50, 5, True], f"the bystander got {found}")
    expect(model.total.item() == 5, "an assignment was lost")


@scenario("(unharmed)")
def swap_begins_in_the_middle_of_a_compiled_call():
    model, in_graph, in_swap = Tally(), Gate(armed=False), Gate()

    def backend(graph, _):
        return lambda *inputs: (in_graph.stop(), graph(*inputs))[1]

    compiled = torch.compile(model, backend=backend)
    compiled(X), compiled(X)
    in_graph = Gate()
    caller = start(lambda: (compiled(X), model.total.item())[1], in_graph)
    swap = start(swapping(model, in_swap), in_swap)
    in_graph.opened.set()
    found = caller.result()
    in_swap.opened.set()
    swap.result()
    expect(found == model.total.item() == 3, "an assignment was lost")


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.shift = nn.Parameter(torch.ones(4), requires_grad=False), torch.zeros(4)

    def forward(self, x):
        return x * self.weight + self.shift


class ScaleWithAHook(Scale):
    reads_of_its_dict = 0

    def __getattribute__(self, name):
        if name == "__dict__":
            ScaleWithAHook.reads_of_its_dict += 1
        return super().__getattribute__(name)


@scenario("(unharmed)")
def guards_see_the_weights_that_their_thread_swapped_in():
    """From torch 2.9 to 2.11, guards pass at once if the dicts that they saw last are unchanged."""
    gate, model = Gate(), nn.Sequential(Scale())
    compiled = torch.compile(lambda x: model(x), backend="aot_eager")
    holder = nn.ModuleDict({"model": model})
    holder.forward = compiled

    def swap():
        for _ in range(3):
            compiled(X)
        return functional_call(holder, {"model.0.weight": nn.Parameter(torch.ones(4))}, X)

    found = during(gate, lambda: (Scale()(X), gate.stop()), swap)[1]
    expect(found.requires_grad, "the swapped weight got no gradient")


def gradient_survives_anothers_compile(model, name):
    """That compile puts its own dicts on the model, between two graphs of the swapped forward."""
    torch._dynamo.reset()
    gate, holder = Gate(), nn.ModuleDict({"model": model})
    pause = torch._dynamo.disable(lambda: gate.stop())

    def forward(x):
        pause()
        return x * model.weight + model.shift

    holder.forward = torch.compile(forward, backend="aot_eager")
    holder(X)
    stand_in = type(getattr(model, name))(torch.ones(4)).requires_grad_()
    swap = partial(functional_call, holder, {f"model.{name}": stand_in}, X)
    found = during(gate, swap, partial(torch.compile(Net(), backend="eager"), X))[0]
    return found.requires_grad


@scenario("(unharmed)")
def guards_keep_their_view_when_another_thread_compiles():
    for kind, name in product((Scale, ScaleWithAHook), ("weight", "shift")):
        found = gradient_survives_anothers_compile(kind(), name)
        expect(found, f"the guards of {kind.__name__} read another's {name}")


@scenario("(alone)")
def guards_and_assignments_of_unusual_modules():
    class Unusual(nn.Module):
        __slots__ = ("in_a_slot",)

        def __init__(self):
            super().__init__()
            self.first, self.second, self.sets = 1, 2, 0

        def __setattr__(self, name, value):
            super().__setattr__(name, value + 1 if name == "first" else value)

        @property
        def doubled(self):
            return self.second

        @doubled.setter
        def doubled(self, value):
            self.second = value * 2

        def forward(self, x):
            self.first, self.doubled, self.in_a_slot = 5, 4, 7
            return x * len([name for name in self.__dict__ if name[0] != "_"]) + self.sets

    model, hooked = Unusual(), ScaleWithAHook()
    calls = [torch.compile(each, backend="eager") for each in (model, hooked)]
    found = [call(X) for call in calls * 2]
    before = ScaleWithAHook.reads_of_its_dict
    found += [calls[1](X), ScaleWithAHook.reads_of_its_dict - before]
    in_a_slot = getattr(model, "in_a_slot", None)  # stock torch 2.12 loses it
    return str([*found, model.first, model.second, in_a_slot, sorted(vars(model))])


@scenario("(limit)", "not yet seen")
def raw_assignment_beside_a_swap():
    model, gate = Tally(), Gate()

    def bystander():
        object.__setattr__(model, "gain", 10)
        return model.gain

    found = during(gate, swapping(model, gate), bystander)[1]
    expect(model.gain == 10, "the assignment was lost")
    expect(found == 10, "the assignment was not yet seen")
