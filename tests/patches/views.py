"""Which objects a thread works on while it swaps or exports, and which modules it keeps apart."""

import copy
import gc
import os
import pickle
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from inspect import CO_GENERATOR
from itertools import count

import torch
from patches.sharing import at_own_gate, idle_thread, scaled
from torch import nn
from torch.func import functional_call
from torch.nn.utils import prune
from torch.nn.utils.stateless import _reparametrize_module

from fxtl_autopatch._patches.libraries.peft_requests.race import Layers, stop_at_own_gate
from fxtl_autopatch._races.harness import (
    TIMEOUT,
    Gate,
    Skip,
    Worker,
    crossed,
    during,
    expect,
    same,
    scenario,
    start,
)
from fxtl_autopatch._races.libraries import library
from fxtl_autopatch._races.work import X


def busy_thread():
    """It has used torch, and has not finished."""
    gate = Gate()
    start(lambda: (nn.Linear(1, 1), gate.stop()), gate)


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


@scenario("(unharmed)")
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


class Transparent(nn.Module):
    """Shares a layer's tables, so that the state dict has the layer's own names."""

    def __init__(self, layer, hold):
        super().__init__()
        self._parameters, self._buffers = layer._parameters, layer._buffers
        self.held = hold(layer)

    def forward(self, x):
        return self.held[0](x) if isinstance(self.held, list) else self.held(x)


@scenario("(alone)")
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


@scenario("shared_parameters", "another's weights")
def twin_that_shares_a_table_beside_a_swap():
    model, gate = Layers(), Gate()
    model.twin, wanted = copy.copy(model.layer), model.layer.weight
    swap = partial(functional_call, model, {"layer.weight": torch.eye(4)}, X, tie_weights=False)
    found = during(gate, at_own_gate(swap)(gate), lambda: model.twin.weight)[1]
    expect(found is wanted, "a bystander had another's weights")


@scenario("shared_parameters", "another's weights")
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


@scenario("shared_parameters", "another's weights")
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


@scenario("shared_parameters", "another's weights")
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


@scenario("shared_parameters", "another's weights")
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


@scenario("shared_parameters", "another's weights")
def helpers_swap_outlasts_its_starters():
    model, gate = Layers(), Gate()
    wanted = model(X)
    with _reparametrize_module(model, scaled(model, 2)):
        swap = at_own_gate(partial(functional_call, model, scaled(model, 3), X))
        helper = start(swap(gate), gate)
    gate.opened.set()
    helper.result()
    expect(same(model(X), wanted), "the model kept another's weights")


@scenario("(fault)")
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


@scenario("(unharmed)")
def no_copy_beside_an_idle_pool():
    pool = ThreadPoolExecutor(1)
    pool.submit(nn.Linear, 1, 1).result(TIMEOUT)
    works_on_the_models_own_objects()


@scenario("(unharmed)")
def no_copy_beside_a_quiet_starter():
    nn.Linear(1, 1)
    worker = Worker(works_on_the_models_own_objects)
    worker.still.wait(TIMEOUT)  # which, unlike a join, the package does not see
    worker.result()


@scenario("(alone)")
def swapped_model_is_freed_at_once():
    gc.disable()
    model = nn.Linear(4, 4)
    functional_call(model, {"bias": X[0]}, X)
    alive = weakref.ref(model)
    del model
    return alive() is None


@scenario("(alone)")
def dynamo_traces_a_functional_call():
    torch.manual_seed(0)
    model = nn.Linear(4, 4)
    swap = torch.compile(lambda x: functional_call(model, {"bias": x[0]}, x), backend="eager")
    found = swap(X)
    return str([found, torch._dynamo.utils.counters["stats"]["unique_graphs"]])


@scenario("(alone)")
def swaps_of_wrong_names_raise_what_torch_raises():
    model, found = nn.Sequential(nn.Linear(4, 4)), []
    for tensors in ({"1.bias": X}, {"0.bias": 1, "1.bias": X}, {"0.in_features": X}, {1: X}):
        try:
            functional_call(model, tensors, X)
        except Exception as error:
            found.append(repr(error))
    return found, type(model[0].bias).__name__


@scenario("(unharmed)")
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


@scenario("(unharmed)")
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


@scenario("shared_parameters", "another's weights")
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


@scenario("export_attributes", "undone|arity mismatch")
def list_is_appended_to_by_a_call_that_began_before_an_export():
    if torch.__version__ < "2.5":
        raise Skip("this torch does not put attributes back")
    model, in_step, in_export = Layers(), Gate(), Gate()
    model.losses = []
    trainer = start(lambda: model.losses.append((model(X), in_step.stop())[1]), in_step)
    exporting = at_own_gate(lambda: torch.export.export(model, (X,), strict=False))
    during(in_export, exporting(in_export), lambda: (in_step.opened.set(), trainer.result()))
    expect(model.losses, "the append was undone")
