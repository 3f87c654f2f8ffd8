"""The races of shared_parameters, its checks for harm and its known limits."""

import copy
import gc
import inspect
import io
import os
import pickle
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from inspect import CO_GENERATOR
from itertools import count, product
from queue import SimpleQueue

import torch
from torch import nn
from torch.func import functional_call
from torch.nn.utils import prune
from torch.nn.utils.stateless import _reparametrize_module

from fxtl_autopatch._patches.libraries.peft_requests.race import Layers, stop_at_own_gate
from fxtl_autopatch._races import work
from fxtl_autopatch._races.harness import (
    FOREIGN_TRACER,
    TIMEOUT,
    Gate,
    Worker,
    crossed,
    during,
    expect,
    same,
    start,
)
from fxtl_autopatch._races.libraries import library
from fxtl_autopatch._races.work import Net, X
from patches.scenarios import Scenarios
from patches.shared.layers import stateful_layers
from patches.shared.threads import at_own_gate, busy_thread, idle_thread, server_that_began_with

scenarios = Scenarios("shared_parameters")


def scaled(model, gain):
    return {name: weight.detach() * gain for name, weight in model.named_parameters()}


@scenarios.race("another's weights")
def overlapping_functional_calls():
    model = Layers()
    calls = [lambda g=gain: functional_call(model, scaled(original, g), X) for gain in (2, 3)]
    original, wanted = copy.deepcopy(model), model(X)
    alone = [call() for call in calls]
    expect(all(map(same, crossed(*map(at_own_gate, calls)), alone)), "a call had another's weights")
    expect(same(model(X), wanted), "the model kept another's weights")


@scenarios.race("another's weights")
def plain_and_compiled_calls_beside_a_functional_call():
    model, gate = Layers(), Gate()
    compiled, wanted = torch.compile(model.layer, backend="aot_eager"), model(X)
    compiled(X)

    def bystander():
        copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
        expect(all(type(c.layer._parameters) is kind for c in copies), "a copy holds a stand-in")
        return [call(X) for call in (model, compiled, *copies)]

    kind, swapping = type(model.layer._parameters), lambda: functional_call(model, zeros, X)
    zeros = scaled(model, 0)
    found = during(gate, at_own_gate(swapping)(gate), bystander)[1]
    expect(all(same(each, wanted) for each in found), "a bystander had another's weights")
    expect(type(model.layer._parameters) is kind, "the model kept a stand-in")


@scenarios.race("another's weights")
def tensor_attribute_and_lstm_beside_a_functional_call():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.gain = nn.LSTM(4, 4), torch.ones(4)

        def forward(self, x):
            x = self.lstm(x)[0]
            stop_at_own_gate()
            return self.lstm(x)[0] * self.gain

    model, gate = Recurrent(), Gate()
    tensors = scaled(model, 2) | {"gain": torch.full((4,), 3.0)}
    wanted = functional_call(model, tensors, X), model(X)
    swapping = at_own_gate(lambda: functional_call(model, tensors, X))
    found = during(gate, swapping(gate), lambda: model(X))
    expect(all(map(same, found, wanted)), "a call had another's weights")


@scenarios.race(f"lost|[fF]ake|cannot assign|{FOREIGN_TRACER}")
def weights_loaded_during_an_export():
    model, gate = Layers(), Gate()
    new = scaled(model, 2)
    exporting = at_own_gate(lambda: torch.export.export(model, (X,), strict=False))
    during(gate, exporting(gate), lambda: model.load_state_dict(new, assign=True))
    expect(same(model.layer.weight.data, new["layer.weight"]), "the update was lost")


@scenarios.race("eval mode")
def training_during_a_script_export():
    library("onnx")
    model, gate = Layers(), Gate()
    exporting = at_own_gate(lambda: torch.onnx.export(model, (X,), io.BytesIO(), dynamo=False))
    expect(during(gate, exporting(gate), lambda: model.training)[1], "a trainer saw eval mode")
    expect(model.training and "training" not in vars(nn.Module), "eval mode stayed")


@scenarios.race("another's weights")
def newcomer_answers_the_forward_that_waits_for_it():
    """It has never used torch, and it reads a plain attribute first."""
    orders, answers, ready = SimpleQueue(), SimpleQueue(), threading.Event()

    def serve():
        ready.set()
        orders.get(timeout=TIMEOUT)
        answers.put((model.gain, model.layer.weight))

    def swap():
        ready.wait(TIMEOUT)
        return functional_call(model, {"gain": X, "layer.weight": torch.eye(4)}, ())

    model = Layers()
    model.gain = torch.zeros(1)
    model.forward = lambda: (orders.put(True), answers.get(timeout=TIMEOUT))[1]
    own = model.gain, model.layer.weight
    Worker(serve)
    expect(all(a is b for a, b in zip(swap(), own, strict=True)), "it got another's weights")


@scenarios.harmless()
def swap_beside_an_idle_thread_keeps_the_models_own_tables():
    idle_thread()
    model = Layers()
    before = vars(model.layer), model.layer._parameters
    model.forward = lambda: (vars(model.layer), model.layer._parameters)
    found = *functional_call(model, scaled(model, 2), ()), *model()
    expect(all(a is b for a, b in zip(found, before * 2, strict=True)), "a table was replaced")


@scenarios.as_on_stock()
def exports_and_swaps_of_layers_that_derive_their_weights():
    found = []
    for make in stateful_layers():
        torch.manual_seed(0)
        model, x = nn.Sequential(make()), torch.ones(2, 4)
        with suppress(Exception):  # older versions cannot export each of them
            found.append(str(torch.export.export(model, (x,), strict=False).graph))
        found.append(sorted((name, type(v).__name__) for name, v in vars(model[0]).items()))
        with suppress(Exception):  # and leave fake tensors in some
            found.append(str((functional_call(model, scaled(model, 2), x), model(x))))
    return found


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.small, self.gain = nn.Linear(4, 4), torch.full((4,), 2.0)

    def forward(self, x):
        return self.small(x) * self.gain


@scenarios.as_on_stock()
def cond_and_fullgraph_inside_a_swap():
    class Router(Scale):
        def forward(self, x):
            return torch.cond(x.sum() > 0, lambda t: self.small(t), lambda t: t * self.gain, (x,))

    torch.manual_seed(0)
    model, three = Scale(), torch.full((4,), 3.0)
    found = [functional_call(model, {"gain": nn.Parameter(three)}, X), model(X)]
    model.compile(backend="eager", fullgraph=True)
    found += [functional_call(model, {"gain": three}, X), model(X)]
    if torch.__version__ >= "2.6":
        found.append(torch.export.export(Router(), (X,), strict=False).graph_module.code)
    return str(found)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.small, self.calls, self.totals = nn.Linear(4, 4), 1, {"all": 2}

    def forward(self, x):
        self.calls += 1
        self.totals["all"] += 5
        return self.small(x) + self.calls + self.totals["all"]


@scenarios.as_on_stock()
def dynamo_traces_assignments_inside_a_swap():
    torch.manual_seed(0)
    model, exported = Counter(), Counter()
    model.compile(backend="eager", fullgraph=True)
    found = [functional_call(model, {"small.bias": nn.Parameter(X[0] * n)}, X) for n in (1, 2)]
    found += [model(X), model.calls, model.totals]
    if torch.__version__ >= "2.6":
        found.append(torch.export.export(exported, (X,), strict=True).module()(X))
    return str([*found, exported.calls, exported.totals])


@scenarios.harmless()
def dynamo_traces_assignments_beside_anothers_swap():
    swapped, own, gate = Counter(), Counter(), Gate()
    swapped.register_forward_pre_hook(lambda *_: gate.stop())
    compiled = torch.compile(own, backend="eager", fullgraph=True)
    during(gate, lambda: functional_call(swapped, scaled(swapped, 2), X), lambda: compiled(X))
    expect((own.calls, swapped.calls) == (2, 2), "an assignment was lost")


@scenarios.as_on_stock()
def functional_call_with_helpers_compiles_and_side_effects():
    class Busy(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.norm, self.lazy = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.LazyLinear(2)
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            self.calls = self.calls + 1
            return self.lazy(self.norm(pool.submit(self.layer, x).result(TIMEOUT) + compiled(x)))

    idle_thread()
    torch.manual_seed(0)
    model, pool, x = Busy(), ThreadPoolExecutor(1), torch.randn(3, 4)
    compiled = torch.compile(lambda t: model.layer(t), backend="aot_eager", fullgraph=True)
    pool.submit(int).result(TIMEOUT)
    found = [functional_call(model, {"layer.weight": torch.eye(4) * n}, x) for n in (1, 2, 3)]
    return [t.tolist() for t in (*found, model(x), *model.state_dict().values())]


@scenarios.harmless()
def running_server_derives_a_weight():
    orders, answers = SimpleQueue(), SimpleQueue()

    def serve():
        while (x := orders.get(timeout=TIMEOUT)) is not None:
            answers.put(x @ (model.layer.weight * 2))

    class Model(Layers):
        def forward(self, x):
            orders.put(x)
            return answers.get(timeout=TIMEOUT)

    model, server = Model(), Worker(serve)
    traced = torch.fx.symbolic_trace(model)
    nn.init.ones_(model.layer.weight)
    expect(same(traced(X).detach(), model(X).detach()), "the old weight is a constant")
    orders.put(None)
    server.result()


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


@scenarios.harmless()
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


@scenarios.harmless()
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


class CompiledScale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.shift = nn.Parameter(torch.ones(4), requires_grad=False), torch.zeros(4)

    def forward(self, x):
        return x * self.weight + self.shift


class ScaleWithAHook(CompiledScale):
    reads_of_its_dict = 0

    def __getattribute__(self, name):
        if name == "__dict__":
            ScaleWithAHook.reads_of_its_dict += 1
        return super().__getattribute__(name)


@scenarios.harmless()
def guards_see_the_weights_that_their_thread_swapped_in():
    """From torch 2.9 to 2.11, guards pass at once if the dicts that they saw last are unchanged."""
    gate, model = Gate(), nn.Sequential(CompiledScale())
    compiled = torch.compile(lambda x: model(x), backend="aot_eager")
    holder = nn.ModuleDict({"model": model})
    holder.forward = compiled

    def swap():
        for _ in range(3):
            compiled(X)
        return functional_call(holder, {"model.0.weight": nn.Parameter(torch.ones(4))}, X)

    found = during(gate, lambda: (CompiledScale()(X), gate.stop()), swap)[1]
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


@scenarios.harmless()
def guards_keep_their_view_when_another_thread_compiles():
    for kind, name in product((CompiledScale, ScaleWithAHook), ("weight", "shift")):
        found = gradient_survives_anothers_compile(kind(), name)
        expect(found, f"the guards of {kind.__name__} read another's {name}")


@scenarios.as_on_stock()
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


@scenarios.limit("not yet seen", right_on_stock=True)
def raw_assignment_beside_a_swap():
    model, gate = Tally(), Gate()

    def bystander():
        object.__setattr__(model, "gain", 10)
        return model.gain

    found = during(gate, swapping(model, gate), bystander)[1]
    expect(model.gain == 10, "the assignment was lost")
    expect(found == 10, "the assignment was not yet seen")


class Transparent(nn.Module):
    """Shares a layer's tables, so that the state dict has the layer's own names."""

    def __init__(self, layer, hold):
        super().__init__()
        self._parameters, self._buffers = layer._parameters, layer._buffers
        self.held = hold(layer)

    def forward(self, x):
        return self.held[0](x) if isinstance(self.held, list) else self.held(x)


@scenarios.as_on_stock()
def swaps_and_exports_reach_layers_that_share_tables():
    torch.manual_seed(0)
    found = []
    for hold in (lambda layer: layer, lambda layer: layer.forward, lambda layer: [layer]):
        model, zeros = Transparent(nn.Linear(4, 4), hold), torch.zeros(4, 4)
        found += [functional_call(model, {"weight": zeros}, X, tie_weights=False), model(X)]
        found.append(torch.export.export(model, (X,), strict=False).graph_module.code)
    twins = nn.Sequential(layer := nn.Linear(4, 4), copy.copy(layer))
    found.append(functional_call(twins, {"0.weight": zeros}, X, tie_weights=False))
    return str([*found, twins[0]._parameters is twins[1]._parameters])


@scenarios.race("another's weights")
def twin_that_shares_a_table_beside_a_swap():
    model, gate = Layers(), Gate()
    model.twin, wanted = copy.copy(model.layer), model.layer.weight
    swap = partial(functional_call, model, {"layer.weight": torch.eye(4)}, X, tie_weights=False)
    found = during(gate, at_own_gate(swap)(gate), lambda: model.twin.weight)[1]
    expect(found is wanted, "a bystander had another's weights")


@scenarios.race("another's weights")
def swap_through_a_wrapper_that_passes_assignments_on():
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = Layers()
            self.inner.register_buffer("gain", torch.ones(4))

        def forward(self, x):
            return self.inner(x)

        @property
        def gain(self):
            return self.inner._buffers["gain"]

        @gain.setter
        def gain(self, value):
            self.inner._buffers["gain"] = value

    model, gate = Wrapper(), Gate()
    wanted = model.gain
    swap = at_own_gate(lambda: functional_call(model, {"gain": X}, X))
    expect(during(gate, swap(gate), lambda: model.gain)[1] is wanted, "it had another's weights")


@scenarios.race("another's weights")
def parent_stores_what_it_derives_from_swapped_weights():
    class Product(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 4)

        def forward(self, x):
            self.square = self.layer.weight @ self.layer.weight
            stop_at_own_gate()
            return x @ self.square

    model = Product()
    calls = [partial(functional_call, model, scaled(model, gain), X) for gain in (2, 3)]
    alone = [call() for call in calls]
    expect(all(map(same, crossed(*map(at_own_gate, calls)), alone)), "a call had another's weights")


@scenarios.race("another's weights")
def swap_ends_in_the_middle_of_a_newcomers_call():
    """The pruned layer's hook has derived its weight from the stand-ins, and left it there."""
    layer = prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.5)
    wanted = layer(X)
    layer.register_forward_pre_hook(lambda *_: stop_at_own_gate())
    gates = Gate(), Gate()

    def first():
        with _reparametrize_module(layer, {"weight_orig": X[:1]}):
            gates[0].stop()
            layer(X)

    swapping, calling = start(first, gates[0]), start(at_own_gate(lambda: layer(X))(gates[1]))
    gates[0].opened.set()
    swapping.result()
    gates[1].opened.set()
    expect(same(calling.result(), wanted), "the call had another's weights")


@scenarios.race("another's weights")
def swap_begins_while_an_rnn_forgets_the_last_one():
    """An RNN lists its weights, and then notes which ones it has listed."""

    class Pausing(nn.LSTM):
        def __setattr__(self, name, value):
            if name == "_flat_weight_refs":
                stop_at_own_gate()
            super().__setattr__(name, value)

    idle_thread()
    layer, gate = Pausing(4, 4), Gate()
    swap = partial(functional_call, layer, scaled(layer, 2), X)
    wanted = swap()[0]
    start(at_own_gate(lambda: layer(X))(gate))
    expect(same(swap()[0], wanted), "the swap ran with another's weights")


@scenarios.race("another's weights")
def helpers_swap_outlasts_its_starters():
    model, gate = Layers(), Gate()
    wanted = model(X)
    with _reparametrize_module(model, scaled(model, 2)):
        swap = at_own_gate(partial(functional_call, model, scaled(model, 3), X))
        helper = start(swap(gate), gate)
    gate.opened.set()
    helper.result()
    expect(same(model(X), wanted), "the model kept another's weights")


@scenarios.when_patched()
def interrupt_at_any_call_of_a_view_leaves_the_model_whole():
    """Torch's own code is not interrupted, for that can leave stand-ins behind on stock too."""

    def interrupt(frame, event, argument):
        # Python 3.10 skips a generator's `finally` if a profiler raises as the generator resumes.
        code = frame.f_code
        is_ours = code.co_filename.endswith("_views.py") and not code.co_flags & CO_GENERATOR
        if event == "call" and is_ours and next(calls) == place:
            sys.setprofile(None)
            raise KeyboardInterrupt

    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    wanted, tensors, own = model(X), scaled(model, 2), objects_of(model)
    for company in (idle_thread, busy_thread):
        company()
        for place in range(60):
            calls = count()
            with suppress(KeyboardInterrupt):
                sys.setprofile(interrupt)
                functional_call(model, tensors, X)
            sys.setprofile(None)
            expect(same(model(X), wanted) and objects_of(model) == own, f"broken at call {place}")
            expect("__getattribute__" not in vars(nn.Linear), f"a hook stayed at call {place}")
        expect(next(calls) < place, "the last calls were never interrupted")


def objects_of(model):
    return [id(each) for m in model.modules() for each in (vars(m), m._parameters, m._buffers)]


def works_on_the_models_own_objects():
    """In a swap, in a swap within a swap, and in an export."""

    class Watched(nn.Sequential):
        def forward(self, x):
            self.calls += 1
            seen.append(objects_of(self) == own)
            return self[0](x) + functional_call(self[0], {"bias": x[0]}, x)

    model, seen = Watched(nn.Linear(4, 4)), []
    model.calls, own = 0, objects_of(model)
    model[0].register_forward_hook(lambda *_: seen.append(objects_of(model) == own))
    functional_call(model, scaled(model, 2), X)
    expect(model.calls == 1, "an assignment was lost")
    torch.export.export(model, (X,), strict=False)
    expect(len(seen) > 5 and all(seen) and objects_of(model) == own, f"it had a copy: {seen}")


@scenarios.harmless()
def no_copy_beside_an_idle_pool():
    pool = ThreadPoolExecutor(1)
    pool.submit(nn.Linear, 1, 1).result(TIMEOUT)
    works_on_the_models_own_objects()


@scenarios.harmless()
def no_copy_beside_a_quiet_starter():
    nn.Linear(1, 1)
    worker = Worker(works_on_the_models_own_objects)
    worker.still.wait(TIMEOUT)  # which, unlike a join, the package does not see
    worker.result()


@scenarios.as_on_stock()
def swapped_model_is_freed_at_once():
    gc.disable()
    model = nn.Linear(4, 4)
    functional_call(model, {"bias": X[0]}, X)
    alive = weakref.ref(model)
    del model
    return alive() is None


@scenarios.as_on_stock()
def dynamo_traces_a_functional_call():
    torch.manual_seed(0)
    model = nn.Linear(4, 4)
    swap = torch.compile(lambda x: functional_call(model, {"bias": x[0]}, x), backend="eager")
    found = swap(X)
    return str([found, torch._dynamo.utils.counters["stats"]["unique_graphs"]])


@scenarios.as_on_stock()
def swaps_of_wrong_names_raise_what_torch_raises():
    model, found = nn.Sequential(nn.Linear(4, 4)), []
    for tensors in ({"1.bias": X}, {"0.bias": 1, "1.bias": X}, {"0.in_features": X}, {1: X}):
        try:
            functional_call(model, tensors, X)
        except Exception as error:
            found.append(repr(error))
    return found, type(model[0].bias).__name__


@scenarios.harmless()
def work_of_a_swap_follows_its_tensors():
    def calls(layers):
        model, events = nn.ModuleList(nn.Linear(4, 4) for _ in range(layers)), []
        model.forward = model[0].forward
        swap = partial(functional_call, model, {"0.bias": X[0]}, X, tie_weights=False)
        swap()
        sys.setprofile(lambda *event: events.append(event[1]))
        swap()
        sys.setprofile(None)
        return events.count("call")

    for company in (idle_thread, busy_thread):
        company()
        expect(calls(200) < calls(2) + 100, "a swap of one tensor worked on every module")


@scenarios.harmless()
def other_instances_can_be_pickled_during_a_swap():
    """cloudpickle stores these classes whole. The pickle loads here, and without the package."""
    cloudpickle = library("cloudpickle")

    class Plain(nn.Linear):
        pass

    class Hooked(nn.Linear):
        def __getattribute__(self, name):
            return 7 if name == "seven" else super().__getattribute__(name)

    model, gate = nn.Sequential(Plain(4, 4), Hooked(4, 4)), Gate()
    model.register_forward_pre_hook(lambda *_: gate.stop())

    def pickles():
        pickle.loads(cloudpickle.dumps(Plain(4, 4)))
        return cloudpickle.dumps([Plain(4, 4), Hooked(4, 4)])

    data = during(gate, partial(functional_call, model, scaled(model, 2), X), pickles)[1]
    code = "import pickle, sys; sys.modules['fxtl_autopatch'] = None\n"
    code += "plain, hooked = pickle.load(sys.stdin.buffer); print(plain.in_features, hooked.seven)"
    done = subprocess.run(
        [sys.executable, "-c", code],
        input=data,
        capture_output=True,
        timeout=TIMEOUT,
        env=os.environ | {"FXTL_DISABLE": "1"},
    )
    expect(done.stdout.split() == [b"4", b"7"], f"the pickle does not load: {done.stderr}")


@scenarios.race("another's weights")
def class_is_unpickled_during_a_swap():
    """cloudpickle then assigns all that it has stored to the very class that it came from."""
    cloudpickle = library("cloudpickle")

    class Plain(nn.Linear):
        pass

    model, gate = Plain(4, 4), Gate()
    model.register_forward_pre_hook(lambda *_: gate.stop())
    wanted, swap = model.weight, partial(functional_call, model, scaled(model, 2), X)
    found = during(gate, swap, lambda: (pickle.loads(cloudpickle.dumps(Plain)), model.weight))[1]
    expect(found[1] is wanted, "a bystander had another's weights")


@scenarios.harmless()
def quiet_starter_is_no_user_of_torch():
    def swap():
        tables = []
        net.linear.register_forward_hook(lambda layer, *_: tables.append(layer._parameters))
        torch.func.functional_call(net, {"linear.bias": X[0]}, X)
        return tables[0]

    net, gate = work.Net(), Gate()
    own = net.linear._parameters
    worker = start(lambda: (gate.stop(), swap())[1], gate)
    gate.opened.set()
    inspect.unwrap(threading.Thread.join)(worker, TIMEOUT)
    expect(worker.value is own, "the swap worked on a copy of the tables")


@scenarios.limit("the model's own weights", right_on_stock=True)
def functional_call_hands_its_layer_to_a_server():
    layer = torch.nn.Linear(4, 4, bias=False)
    ask = server_that_began_with(int, lambda: layer(X))
    model = torch.nn.Sequential(layer)
    model.forward = ask
    result = torch.func.functional_call(model, {"0.weight": torch.zeros(4, 4)}, ())
    expect(not result.any(), "the server used the model's own weights")


@scenarios.as_on_stock()
def compiled_forward_assigns_a_buffer():
    class Averaging(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(1))

        def forward(self, x):
            self.mean = 0.5 * self.mean + x
            return x + self.mean

    model = Averaging()
    compiled = torch.compile(model, backend="eager")
    results = [compiled(torch.ones(1)).item() for _ in range(3)]
    return results, model.state_dict()["mean"].item(), "mean" in vars(model)
