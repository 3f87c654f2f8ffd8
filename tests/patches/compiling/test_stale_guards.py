"""The races of stale_guards, its checks for harm and its known limits."""

import queue
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import torch
from torch import nn

from fxtl_autopatch._races import work
from fxtl_autopatch._races.harness import (
    TIMEOUT,
    Counting,
    Gate,
    Worker,
    during,
    expect,
    same,
    start,
    wait,
)
from fxtl_autopatch._races.work import X
from patches.neighbours import Exporter
from patches.scenarios import Scenarios
from patches.shared.threads import until_all_wait

scenarios = Scenarios("stale_guards")


def _changed_during_a_compile(change):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.activation, self.gains = nn.Linear(4, 4), torch.relu, [2.0]
            self.options, self.mode = {"shift": 1}, "sum"

        def forward(self, t):
            t = self.activation(self.layer(t))
            for value in (*self.gains, *self.options.values()):
                t = t * value + 1
            t = t + 1 if self.mode == "sum" else t - 1
            return t + 100 if self.training else t

    model, gate = Model(), Gate()
    compiled = torch.compile(model, backend=Counting(gate))
    with suppress(Exception):  # that one call may see half of the change
        during(gate, lambda: compiled(X), lambda: change(model))
    expect(all(same(compiled(X), model(X)) for _ in range(2)), "compiled code keeps the old value")


for _name, _change in {
    "eval": lambda model: model.eval(),
    "function": lambda model: setattr(model, "activation", torch.neg),
    "string": lambda model: setattr(model, "mode", "difference"),
    "item": lambda model: model.gains.__setitem__(0, 3.0),
    "length": lambda model: model.gains.append(3.0),
    "keys": lambda model: model.options.update(scale=2),
}.items():
    scenarios.race("old value", name=f"{_name}_changed_during_a_compile")(
        lambda change=_change: _changed_during_a_compile(change)
    )


@scenarios.harmless()
def compiles_own_side_effects_are_nobody_elses():
    class Model(torch.nn.Module):
        table, compiles = None, 0

        @torch.compiler.assume_constant_result
        def build(self):
            self.table = [1, 2]
            return True

        def forward(self, x):
            if self.table is None:
                self.build()
            return x * 2 + (self.compiles >= 0)

    def backend(graph, inputs):
        model.compiles += 1
        return graph.forward

    with ThreadPoolExecutor(1) as pool:
        model = pool.submit(Model).result(TIMEOUT)
        Exporter(int)
        vars(model).update(table=None, compiles=0)
        until_all_wait()
        compiled = torch.compile(model, backend=backend)
        compiled(X), compiled(X)
    expect(model.compiles == 1, "the second call compiled again")


@scenarios.harmless()
def compile_keeps_no_waiting_threads_tensors_alive():
    def hold_a_tensor():
        tensor = torch.ones(1)
        references.append(weakref.ref(tensor))
        holding.stop()

    references, holding, compiling = [], Gate(), Gate()
    holder = start(hold_a_tensor, holding)
    until_all_wait()

    def let_go():
        holding.opened.set(), holder.result()
        return references[0]()

    expect(during(compiling, work.backend(compiling), let_go)[1] is None, "the tensor lived on")


@scenarios.race("old value")
def value_changed_by_a_thread_that_then_waits_again():
    """It is in the same function at the compile's end as at its start, but in another call."""

    def control():
        for gain in iter(orders.get, None):
            settings.gain = gain
            done.set()

    def backend(graph, inputs):
        if not done.is_set():
            orders.put(5), wait(done), until_all_wait()
        return graph.forward

    settings, orders, done = types.SimpleNamespace(gain=2), queue.Queue(), threading.Event()
    Worker(control), until_all_wait()
    compiled = torch.compile(lambda t: t * settings.gain, backend=backend)
    compiled(X)
    expect(same(compiled(X), X * 5), "compiled code keeps the old value")
