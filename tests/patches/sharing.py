"""Further races on shared models, compiled code and the switches in C++."""

import copy
import io
import pickle
import random
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from queue import SimpleQueue

import torch
from patches.more_work import LOST_PATCHER
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.func import functional_call
from torch.nn import attention

from fxtl_autopatch._patches.libraries.peft_requests.race import Layers, own, stop_at_own_gate
from fxtl_autopatch._patches.switches.error_on_graph_break.race import two_graphs
from fxtl_autopatch._patches.switches.own_kernels.race import attend
from fxtl_autopatch._races import work
from fxtl_autopatch._races.harness import (
    FOREIGN_TRACER,
    TIMEOUT,
    Counting,
    Enough,
    Gate,
    Skip,
    Worker,
    crossed,
    during,
    expect,
    need,
    same,
    scenario,
    start,
)
from fxtl_autopatch._races.kernels import only
from fxtl_autopatch._races.libraries import library
from fxtl_autopatch._races.work import Net, X, inside, warm


def idle_thread():
    threading.Thread(target=threading.Event().wait, args=(TIMEOUT,), daemon=True).start()


def at_own_gate(function):
    def make(gate):
        def run():
            own.gate = gate
            return function()

        return run

    return make


def scaled(model, gain):
    return {name: weight.detach() * gain for name, weight in model.named_parameters()}


@scenario("shared_parameters", "another's weights")
def overlapping_functional_calls():
    model = Layers()
    calls = [lambda g=gain: functional_call(model, scaled(original, g), X) for gain in (2, 3)]
    original, wanted = copy.deepcopy(model), model(X)
    alone = [call() for call in calls]
    expect(all(map(same, crossed(*map(at_own_gate, calls)), alone)), "a call had another's weights")
    expect(same(model(X), wanted), "the model kept another's weights")


@scenario("shared_parameters", "another's weights")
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


@scenario("shared_parameters", "another's weights")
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


@scenario("shared_parameters", f"lost|[fF]ake|cannot assign|{FOREIGN_TRACER}")
def weights_loaded_during_an_export():
    model, gate = Layers(), Gate()
    new = scaled(model, 2)
    exporting = at_own_gate(lambda: torch.export.export(model, (X,), strict=False))
    during(gate, exporting(gate), lambda: model.load_state_dict(new, assign=True))
    expect(same(model.layer.weight.data, new["layer.weight"]), "the update was lost")


@scenario("shared_parameters", "eval mode")
def training_during_a_script_export():
    library("onnx")
    model, gate = Layers(), Gate()
    exporting = at_own_gate(lambda: torch.onnx.export(model, (X,), io.BytesIO(), dynamo=False))
    expect(during(gate, exporting(gate), lambda: model.training)[1], "a trainer saw eval mode")
    expect(model.training and "training" not in vars(nn.Module), "eval mode stayed")


@scenario("export_attributes", f"undone|arity mismatch|{FOREIGN_TRACER}")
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


@scenario("shared_parameters", "another's weights")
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


@scenario("(unharmed)")
def swap_beside_an_idle_thread_keeps_the_models_own_tables():
    idle_thread()
    model = Layers()
    before = vars(model.layer), model.layer._parameters
    model.forward = lambda: (vars(model.layer), model.layer._parameters)
    found = *functional_call(model, scaled(model, 2), ()), *model()
    expect(all(a is b for a, b in zip(found, before * 2, strict=True)), "a table was replaced")


@scenario("(alone)")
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


def stateful_layers():
    from torch.nn.utils import parametrizations, prune

    return [
        lambda: nn.LSTM(4, 4),
        lambda: nn.GRU(4, 4),
        lambda: prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.5),
        lambda: nn.utils.weight_norm(nn.Linear(4, 4)),
        lambda: parametrizations.spectral_norm(nn.Linear(4, 4)),
    ]


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.small, self.gain = nn.Linear(4, 4), torch.full((4,), 2.0)

    def forward(self, x):
        return self.small(x) * self.gain


@scenario("(alone)")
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


@scenario("(alone)")
def dynamo_traces_assignments_inside_a_swap():
    torch.manual_seed(0)
    model, exported = Counter(), Counter()
    model.compile(backend="eager", fullgraph=True)
    found = [functional_call(model, {"small.bias": nn.Parameter(X[0] * n)}, X) for n in (1, 2)]
    found += [model(X), model.calls, model.totals]
    if torch.__version__ >= "2.6":
        found.append(torch.export.export(exported, (X,), strict=True).module()(X))
    return str([*found, exported.calls, exported.totals])


@scenario("(unharmed)")
def dynamo_traces_assignments_beside_anothers_swap():
    swapped, own, gate = Counter(), Counter(), Gate()
    swapped.register_forward_pre_hook(lambda *_: gate.stop())
    compiled = torch.compile(own, backend="eager", fullgraph=True)
    during(gate, lambda: functional_call(swapped, scaled(swapped, 2), X), lambda: compiled(X))
    expect((own.calls, swapped.calls) == (2, 2), "an assignment was lost")


@scenario("(alone)")
def overlapping_flags_give_no_warning_that_stock_does_not():
    """Writing oneDNN's TF32 switch warns, on a build that lacks it."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        crossed(inside(torch.backends.mkldnn.flags), inside(torch.backends.mkldnn.flags))
        torch.backends.mkldnn.enabled = True
    return sorted({(str(each.message), each.filename) for each in caught})


@scenario("(alone)")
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


@scenario("export_attributes", f"AssertionError|undone|{FOREIGN_TRACER}")
def buffer_assigned_during_an_export():
    model, gate = Layers(), Gate()
    model.register_buffer("average", torch.zeros(1))
    exporting = at_own_gate(lambda: torch.export.export(model, (X,), strict=False))
    during(gate, exporting(gate), lambda: setattr(model, "average", torch.ones(1)))
    expect(model.average.item() == 1, "the assignment was undone")


@scenario("onnx_export", f"the other's graph|Error when translating node|{LOST_PATCHER}")
def overlapping_dynamo_exports():
    evaluator = library("onnxscript.evaluator")
    stock = evaluator.default_as  # which names, in a global, the graph that gets the next nodes

    @contextmanager
    def default_as(recorder):
        with stock(recorder):
            stop_at_own_gate()
            yield

    evaluator.default_as = default_as
    exporting = at_own_gate(lambda: torch.onnx.export(Net().eval(), (X,), dynamo=True))
    for program in crossed(exporting, exporting):
        kinds = [node.op_type for node in program.model.graph]
        expect(kinds.count("Relu") == 1, "a node went into the other's graph")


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
    scenario("stale_guards", "old value", name=f"{_name}_changed_during_a_compile")(
        lambda change=_change: _changed_during_a_compile(change)
    )


@scenario("dynamo_switches", "ran eagerly")
def graph_break_during_fullgraph_call():
    gate = Gate()
    during(gate, work.running(gate, fullgraph=True), warm(two_graphs))


@scenario("random_state", "a draw was repeated")
def python_draw_during_a_failed_compile():
    gate = Gate()

    def backend(graph, inputs):
        gate.stop()
        raise Enough

    def compiling():
        with suppress(Enough):
            torch.compile(lambda t: t + 1, backend=backend)(X)

    expect(during(gate, compiling, random.random)[1] != random.random(), "a draw was repeated")


@scenario("(unharmed)")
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


@scenario("own_kernels", "another's kernel")
def compile_beside_another_kernel_choice():
    def kernels():
        graphs = []
        backend = aot_autograd(fw_compiler=lambda g, i: graphs.append(g) or work.boxed(g, i))
        torch.compile(lambda t: attend(t), backend=backend)(torch.ones(1, 2, 4, 8))
        return [str(node.target) for node in graphs[0].graph.nodes]

    gate = Gate()
    expect(during(gate, only("MATH")(gate), kernels)[1] == kernels(), "it has another's kernel")


@scenario("(alone)")
def own_kernel_choice_reaches_checkpoints_and_helpers():
    idle_thread()
    x = torch.ones(1, 2, 4, 8, requires_grad=True)

    def step():
        y = torch.utils.checkpoint.checkpoint(attend, x, use_reentrant=False)
        return type(y.grad_fn).__name__, torch.autograd.grad(y.sum(), x)[0].tolist()

    with attention.sdpa_kernel(attention.SDPBackend.MATH):
        torch.backends.cudnn.benchmark = True  # which is to outlast the block
        found = [step(), Worker(step).result()]
    return found, step(), torch.backends.cudnn.benchmark


@scenario("backend_flags", "undone")
def assignment_beside_a_flags_block():
    gate, cudnn = Gate(), torch.backends.cudnn
    during(gate, inside(cudnn.flags)(gate), lambda: setattr(cudnn, "deterministic", True))
    expect(cudnn.deterministic and cudnn.enabled, "an assignment was undone")


@scenario("backend_flags", "stayed")
def overlapping_precision_blocks():
    need(torch.backends, "fp32_precision")
    lowered = inside(lambda: torch.backends.flags(fp32_precision="tf32"))
    crossed(lowered, lowered)
    expect(torch.backends.fp32_precision == "none", "the lower precision stayed")


@scenario("backend_flags", "stayed off")
def export_beside_a_flags_block():
    crossed(inside(torch.backends.mkldnn.flags), work.export)
    expect(torch.backends.mkldnn.enabled, "oneDNN stayed off")


@scenario("sdpa_kernel", "stayed")
def kernel_blocks_in_any_order():
    """Seeded. Each thread holds one block, and they end in a shuffled order."""
    cuda, rng = torch.backends.cuda, random.Random(0)
    for _ in range(20):
        kernels = {Gate(): rng.choice(["MATH", "FLASH_ATTENTION"]) for _ in range(4)}
        workers = {gate: start(only(name)(gate), gate) for gate, name in kernels.items()}
        for gate in rng.sample(list(kernels), 4):
            gate.opened.set()
            workers[gate].result()
            del kernels[gate]
            wanted = list(kernels.values())[-1:] or ["MATH", "FLASH_ATTENTION"]
            found = ["MATH"] * cuda.math_sdp_enabled() + [
                "FLASH_ATTENTION"
            ] * cuda.flash_sdp_enabled()
            expect(found == wanted, "the wrong choice stayed")


@scenario("module_trackers", "blind")
def tracker_after_overlapping_compiled_modules():
    if torch.__version__ < "2.6":
        raise Skip("this torch has no ModTracker")
    from torch.distributed._tools.mod_tracker import ModTracker

    def calling(gate):
        backend = lambda graph, inputs: work.pausing(gate, graph.forward)  # noqa: E731
        compiled = torch.compile(Sine(), backend=backend)
        compiled(X)
        return lambda: compiled(X)

    class Sine(nn.Module):
        def forward(self, x):
            return x.sin()

    crossed(calling, calling)
    seen, tracker = [], ModTracker()
    tracker.register_user_hooks(pre_fw_hook=lambda module, inputs: seen.append(module))
    with tracker:
        Sine()(X)
    expect(seen, "the tracker has gone blind")


@scenario("profiler_threads", "let|died|[pP]rofiler|INTERNAL ASSERT")
def profile_stopped_by_another_thread():
    profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
    profile.start()
    X.sin()
    with ThreadPoolExecutor(1) as pool:
        error = pool.submit(profile.stop).exception(TIMEOUT)
    expect("another thread" in str(error), "it was let through")
    profile.stop()
    expect("aten::sin" in {event.name for event in profile.events()}, "the trace was let go")
