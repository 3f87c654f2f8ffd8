"""The steps from which differential.py makes programs. Each takes a seeded `random.Random` for its
choices, and returns what a user could see."""

import collections
import contextlib
import functools
import importlib
import io
import math
import mmap
import os
import pickle
import random
import tempfile
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import cloudpickle
import numpy
import torch
import torch.nn.functional as F
from patches.shared.dtypes import encoded
from patches.shared.layers import stateful_layers
from torch import nn
from torch._decomp import core_aten_decompositions
from torch._dynamo import config
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import attention
from torch.nn.utils import parametrizations, parametrize
from torch.utils import checkpoint as checkpointing
from torch.utils.flop_counter import FlopCounterMode

device = "cpu"
graphs, runs = [], []


def data(rng, **options):
    rows = rng.choice([2, 3, 5])
    return torch.linspace(0, 1, rows * 4).reshape(rows, 4).requires_grad_(**options)


def counting(name):
    def backend(graph, inputs):
        graphs.append(len(graph.graph.nodes))
        compiled = torch._dynamo.lookup_backend(name)(graph, inputs)
        return lambda *args: (runs.append(None), compiled(*args))[1]

    return backend


def listing(graph, inputs):
    graphs.append([str(node.target).partition(" at 0x")[0] for node in graph.graph.nodes])
    return make_boxed_func(graph.forward)


DECOMPOSING = aot_autograd(fw_compiler=listing, decompositions=core_aten_decompositions())
BACKENDS = [counting("eager"), counting("aot_eager"), counting(DECOMPOSING)]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.scale = nn.Linear(4, 4), nn.Parameter(torch.ones(4))

    def branch(self, x):
        return self.linear(x) * self.scale.abs() / math.sqrt(x.size(1))

    def forward(self, x):
        return self.branch(x).relu() * math.pow(max(2, 3), 2)


class FansOut(Net):
    def forward(self, x):
        with ThreadPoolExecutor(1) as pool:
            first = pool.submit(self.branch, x).result(60)
        found = []
        thread = threading.Thread(target=lambda: found.append(self.branch(x)))
        thread.start()
        thread.join(60)
        return first + found[0]


@torch.compiler.assume_constant_result
def drawn_constant():
    return torch.rand(()).item() + random.random()


@torch.compiler.allow_in_graph
def adds_a_filter(x):
    warnings.filterwarnings("ignore", "added in a trace")
    return x + 1


def breaks(x):
    x = x.sin()
    torch._dynamo.graph_break()
    return x.cos()


def toggles_determinism(x):
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(not before)
    x = breaks(x)
    torch.use_deterministic_algorithms(before)
    return x


def sets_precision(x):
    torch.backends.cuda.matmul.allow_tf32 = True
    torch.set_float32_matmul_precision("high")
    return x + 1


def seeds(x):
    torch.manual_seed(3)
    return x + torch.rand(4)


def imports(x):
    from torch.compiler import is_compiling
    from torch.utils.checkpoint import checkpoint

    return torch.vmap(torch.sin)(checkpoint(torch.cos, x, use_reentrant=False)) + is_compiling()


def inside(block):
    def function(x):
        with block():
            return checkpointing.checkpoint(torch.sin, x, use_reentrant=False) + 1

    return function


FUNCTIONS = [
    lambda x: x.sin() * 2,
    lambda x: x / math.sqrt(max(x.shape[0], 1)),
    lambda x: x * random.random() + random.randint(0, 9),
    lambda x: F.dropout(x, 0.5),
    lambda x: x * drawn_constant(),
    lambda x: adds_a_filter(x) * 2,
    lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
    lambda x: x + torch.compiler.is_compiling() + torch.onnx.is_in_onnx_export(),
    lambda x: checkpointing.checkpoint(F.dropout, x, use_reentrant=False),
    breaks,
    toggles_determinism,
    sets_precision,
    seeds,
    imports,
    inside(lambda: checkpointing.set_checkpoint_early_stop(False)),
    inside(lambda: config.patch(verbose=False)),
    inside(lambda: parametrize.cached()),
    inside(lambda: attention.sdpa_kernel(attention.SDPBackend.MATH)),
]


def run_backward(function, x):
    y = function(x)
    y.sum().backward()
    return y, x.grad


def compile_options(rng):
    options = {"dynamic": rng.choice([None, False, True]), "fullgraph": rng.random() < 0.25}
    return {"backend": rng.choice(BACKENDS), **options}


def seed(rng):
    number = rng.randrange(100)
    torch.manual_seed(number)
    random.seed(number)


def draw(rng):
    with torch.random.fork_rng(devices=[], enabled=rng.random() < 0.3):
        order = list(torch.utils.data.DataLoader(range(4), shuffle=True))
        kinds = torch.randn(2), torch.randperm(4), torch.poisson(torch.ones(2)), F.rrelu(-data(rng))
        return order, kinds, random.random(), torch.initial_seed()


def compile_function(rng):
    compiled = torch.compile(rng.choice(FUNCTIONS), **compile_options(rng))
    return [run_backward(compiled, data(rng)) for _ in range(rng.randint(1, 3))]


def compile_module(rng):
    normed = lambda: parametrizations.weight_norm(nn.Linear(4, 4))  # noqa: E731
    make = rng.choice([Net, normed, lambda: nn.LazyLinear(4), lambda: nn.BatchNorm1d(4)])
    model = nn.Sequential(make(), nn.Dropout(0.5))
    return run_backward(torch.compile(model, **compile_options(rng)), data(rng)), model.state_dict()


def compile_with_inductor(rng):
    # A matrix product needs no C++ build.
    with torch.no_grad(), torch._inductor.config.patch({"cpp.vec_isa_ok": False}):
        return torch.compile(lambda x: x @ x.T)(data(rng))


def backend_draws(rng):
    def backend(graph, inputs):
        torch.rand(3), random.random()
        return graph.forward

    return torch.compile(lambda x: x + 1, backend=backend)(data(rng))


def backend_sets(rng):
    def backend(graph, inputs):
        torch.use_deterministic_algorithms(True)
        return graph.forward

    return torch.compile(lambda x: x + 2, backend=backend)(data(rng))


def checkpoint(rng):
    def block(t):
        runs.append(None)
        return F.dropout(t.cpu(), 0.5).to(t.device) * inner(t)

    inner = torch.compile(FUNCTIONS[0], **compile_options(rng)) if rng.random() < 0.6 else torch.exp
    reentrant, x = rng.random() < 0.5, data(rng).detach().to(device).requires_grad_()
    return run_backward(lambda t: checkpointing.checkpoint(block, t, use_reentrant=reentrant), x)


def trace(rng):
    model = rng.choice([Net, FansOut, lambda: torch.compile(Net(), backend="eager")])()
    return torch.fx.symbolic_trace(nn.Sequential(model)).code


def record(rng):
    function = rng.choice([Net(), *FUNCTIONS[:4], FUNCTIONS[6]])
    return make_fx(lambda x: function(x))(data(rng)).code


def jit(rng):
    model = rng.choice([Net, lambda: parametrizations.weight_norm(nn.Linear(4, 4))])()
    x = data(rng)
    return (torch.jit.trace(model, x) if rng.random() < 0.5 else torch.jit.script(model))(x)


def export(rng):
    x = data(rng, requires_grad=False)
    program = torch.export.export(Net(), (x,), strict=rng.random() < 0.5)
    if rng.random() < 0.2:
        program = program.run_decompositions()
    if rng.random() < 0.3:
        torch.export.save(program, file := io.BytesIO())
        assert b"fxtl_autopatch" not in file.getvalue()
        program = torch.export.load(io.BytesIO(file.getvalue()))
    return [str(node.target) for node in program.graph.nodes], program.module()(x)


def eager_operator(rng):
    return FUNCTIONS[6](data(rng, requires_grad=False))


def count_flops(rng):
    with FlopCounterMode(display=False) as counter:
        y = torch.compile(lambda x: x @ x.T, backend=BACKENDS[0])(data(rng))
    return y, counter.get_total_flops()


def import_more(rng):
    names = ["torch.ao.quantization.quantize_fx", "torch._inductor.decomposition", "torch.onnx"]
    return importlib.import_module(rng.choice([*names, "torch.fx.passes.shape_prop"])).__name__


def pickle_something(rng):
    def function(x):
        return x + 1

    makers = [
        lambda: torch.compiler.disable(function),
        lambda: torch.compile(function, backend="eager"),
        lambda: torch.compiler.set_stance("force_eager")(function),
        lambda: config.patch(verbose=True)(function),
        lambda: torch.fx.symbolic_trace(Net()),
        lambda: type(parametrizations.weight_norm(nn.Linear(4, 4))),
        lambda: (math, max, torch.compiler, torch.fx.traceback),
    ]
    pickled = cloudpickle.dumps(rng.choice(makers)())
    # Loading it must not need this package.
    return b"fxtl_autopatch." in pickled, type(pickle.loads(pickled)).__name__


def save_and_load(rng):
    value = rng.choice([torch.eye(2).to_sparse(), Net().state_dict(), range(3), slice(1, 2)])
    torch.save(value, file := io.BytesIO())
    return repr(torch.load(io.BytesIO(file.getvalue()), weights_only=True))


def swap_weights(rng):
    net = rng.choice([Net, FansOut])()
    weights = {name: weight * 2 for name, weight in net.named_parameters() if rng.random() < 0.8}
    functions = [
        lambda x: torch.func.functional_call(net, weights, x),
        lambda x: torch.func.functional_call(torch.compile(Net(), backend=BACKENDS[1]), {}, x),
        torch.compile(
            lambda x: torch.func.functional_call(plain, {"scale": x[0]}, x), **compile_options(rng)
        ),
    ]
    plain = Net()
    return run_backward(rng.choice(functions), data(rng)), net.state_dict(), repr(net._parameters)


def forward_mode(rng):
    def tangent(x):
        return torch.func.jvp(torch.sin, (x,), (x,))[1]

    x = data(rng).detach()
    nested = lambda t: torch.func.jvp(tangent, (t,), (t,))  # noqa: E731
    functions = [
        tangent,
        nested,
        torch.func.jacfwd(torch.cos),
        torch.compile(tangent, backend="eager"),
    ]
    with torch.autograd.forward_ad.dual_level() if rng.random() < 0.2 else contextlib.nullcontext():
        return rng.choice(functions)(x)


def mixed_precision(rng):
    net = Net()
    with torch.autocast("cpu", torch.bfloat16):
        loss, cached = net(net(data(rng))).sum(), torch.is_autocast_cache_enabled()
    return torch.autograd.grad(loss, net.linear.weight), cached


def scope_a_dtype(rng):
    """As a user does, or as a library does, which is known by its module's name."""
    names = {"__name__": rng.choice(["__main__", "transformers.stand_in"]), "torch": torch}
    set_dtype, before = (
        eval("lambda d: torch.set_default_dtype(d)", names),
        torch.get_default_dtype(),
    )
    set_dtype(rng.choice([torch.float64, torch.bfloat16, torch.float32, torch.int32]))
    try:
        return (
            Net().state_dict(),
            torch.arange(3) / 7,
            torch.get_default_dtype(),
            torch.Tensor([0.1]),
        )
    finally:
        set_dtype(before)


def derive_weights(rng):
    """Exports and swaps a layer that keeps tensors of its own making."""
    model, x = nn.Sequential(rng.choice(stateful_layers())()), data(rng).detach()
    weights = {name: weight.detach() * 2 for name, weight in model.named_parameters()}
    swapped = torch.func.functional_call(model, weights, x)
    graph = str(torch.export.export(model, (x,), strict=False).graph)
    return swapped, graph, [type(value).__name__ for value in vars(model[0]).values()], model(x)


def _keep(store, layer, inputs, output):
    store["hidden"] = output


def export_with_hooks(rng):
    """A hook fills one of the model's containers, which the forward then reads."""

    class Taps(Net):
        def forward(self, x):
            self.branch(x)
            return self.taps["hidden"] * 2

    net, x = Taps(), data(rng).detach()
    net.taps = rng.choice([dict, collections.OrderedDict])()
    net.linear.register_forward_hook(functools.partial(_keep, net.taps))
    with torch.no_grad():
        net(x)
    return torch.export.export(net, (x,), strict=False).module()(x + 1), list(net.taps)


def swap_shared_tables(rng):
    class Transparent(nn.Module):
        def __init__(self, layer):
            super().__init__()
            self._parameters, self.run = layer._parameters, layer.forward

        def forward(self, x):
            return self.run(x)

    net = Transparent(nn.Linear(4, 4))
    weights = {name: weight * 2 for name, weight in net.named_parameters()}
    return run_backward(lambda x: torch.func.functional_call(net, weights, x), data(rng))


def build_from_numpy_scalars(rng):
    from lightning.pytorch.plugins import DoublePrecision, HalfPrecision

    whole, half = numpy.prod([2, rng.choice([1, 3])]), numpy.float64(0.5)
    with rng.choice([DoublePrecision, HalfPrecision])().module_init_context():
        made = torch.Tensor(whole, 4).zero_(), torch.arange(3) * half, torch.full((whole,), half)
    return [(tensor, tensor.dtype) for tensor in made]


def backward_under_a_dtype(rng):
    def noisy(t):
        return (t * torch.rand(4) + torch.arange(4) / 7).sin()

    before, reentrant = torch.get_default_dtype(), rng.random() < 0.5
    torch.set_default_dtype(rng.choice([torch.float64, torch.bfloat16]))
    try:
        saving = lambda t: checkpointing.checkpoint(noisy, t, use_reentrant=reentrant)  # noqa: E731
        return run_backward(saving, data(rng))
    finally:
        torch.set_default_dtype(before)


def imitations_in_use(rng):
    """Whether a swap works on a copy of the model's tables, and a Lightning step under a mode."""
    from lightning.pytorch.plugins import DoublePrecision

    net, seen = Net(), []
    own = net.linear._parameters
    net.linear.register_forward_hook(lambda layer, *_: seen.append(layer._parameters is not own))
    torch.func.functional_call(net, {"linear.bias": torch.ones(4)}, data(rng))
    with DoublePrecision().forward_context():
        return any(seen), torch._C._len_torch_function_stack() > 0


def train_in_a_precision(rng):
    """Builds a model and runs a step as Lightning does, with nn.Transformer's fast path."""
    from lightning.pytorch.plugins import DoublePrecision, HalfPrecision

    precision = rng.choice([DoublePrecision, HalfPrecision])()
    with precision.module_init_context():
        state = Net().state_dict()
    with precision.forward_context():
        return state, encoded(), torch.arange(3) / 7, torch.finfo().bits


def choose_kernels(rng):
    backends = torch.backends
    blocks = [backends.cudnn.flags, backends.mkldnn.flags, BLOCKS["sdpa"]]
    with rng.choice(blocks)(), rng.choice(blocks)():
        backends.cudnn.benchmark = rng.random() < 0.5
        attend = lambda t: F.scaled_dot_product_attention(*[t[None, None]] * 3)  # noqa: E731
        saving = lambda t: checkpointing.checkpoint(attend, t, use_reentrant=False)  # noqa: E731
        function = rng.choice([saving, torch.compile(attend, backend=BACKENDS[2])])
        return run_backward(function, data(rng)), settings()


def map_a_file(rng):
    options, flags = (
        torch.serialization.set_default_mmap_options,
        [mmap.MAP_SHARED, mmap.MAP_PRIVATE],
    )
    with tempfile.NamedTemporaryFile() as file:
        torch.save(torch.ones(2), file.name)
        with options(rng.choice(flags)):
            torch.load(file.name, mmap=True).add_(1)
        torch.load(file.name, mmap=True).add_(2)
        return torch.load(file.name)


def export_with_state(rng):
    class Counts(Net):
        def forward(self, x):
            self.calls += 1
            self.total = self.total + x.sum()
            return torch.cond(x.sum() > 0, self.linear, torch.sin, (x,))

    net, x = Counts(), data(rng).detach()
    net.calls = 0
    net.register_buffer("total", torch.zeros(()))
    with torch.no_grad():
        return str(torch.export.export(net, (x,), strict=False).graph), net.calls, net.state_dict()


def profile(rng):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        data(rng).sin()
    return sorted({event.name for event in profiler.events()})


def draft(rng):
    return torch.export.draft_export(Net(), (data(rng),)).module()(data(rng))


def pool_buffers(rng):
    from torch._functorch._activation_offloading import offload_ops

    with offload_ops.pinned_memory_pool(rng.random() < 0.5):
        return offload_ops._pool_enabled, offload_ops._pinned_pool


def parallel_context(rng):
    from torch.distributed.tensor.experimental import context_parallel
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        mesh, x = torch.distributed.device_mesh.init_device_mesh("cpu", (2,)), data(rng)[None]
        with context_parallel(mesh, buffers=[torch.ones(1, 8)], buffer_seq_dims=[1]):
            return torch.nn.functional.scaled_dot_product_attention(x, x, x)
    finally:
        torch.distributed.destroy_process_group()


def with_mocks(rng):
    names = ["torch.set_default_dtype", "torch.compiler.is_compiling", "threading.Thread.start"]
    with mock.patch(rng.choice([*names, "torch.nn.Module.train"]), return_value=False):
        return rng.choice([choose_kernels, mixed_precision, draw])(rng)


def interrupt(rng):
    def interrupted(*args):
        raise KeyboardInterrupt

    net, x = Net(), data(rng)
    net.linear.register_forward_hook(interrupted)
    with (
        contextlib.suppress(KeyboardInterrupt),
        rng.choice([BLOCKS["sdpa"], torch.backends.cudnn.flags])(),
    ):
        torch.func.functional_call(net, {"scale": x[0]}, x)
    return net.state_dict()


def finalize(rng):
    """A finalizer that uses torch runs in the middle of a swap."""
    net, found = Net(), []
    garbage = [Net()]
    weakref.finalize(garbage[0], lambda: found.append(choose_kernels(rng)))
    net.linear.register_forward_hook(lambda *args: garbage.clear())
    return torch.func.functional_call(net, {"scale": torch.zeros(4)}, data(rng)), found


def fork(rng):
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            with BLOCKS["sdpa"](), torch.no_grad():
                made = torch.func.functional_call(Net(), {"scale": torch.rand(4)}, data(rng))
            os.write(writing, repr([made.tolist(), settings()["kernels"]]).encode())
        finally:
            os._exit(0)
    os.close(writing), os.waitpid(child, 0)
    with open(reading) as pipe:
        return pipe.read()


def set_globally(rng):
    rng.choice(
        [
            lambda: torch.set_default_dtype(rng.choice([torch.float32, torch.float64])),
            lambda: torch.use_deterministic_algorithms(rng.random() < 0.5),
            lambda: torch.set_float32_matmul_precision(rng.choice(["highest", "high", "medium"])),
            lambda: torch.compiler.set_stance(rng.choice(["default", "default", "force_eager"])),
            torch.compiler.reset,
        ]
    )()


def assign(rng):
    name, value = rng.choice(
        [("cache_size_limit", 2), ("cache_size_limit", 64), ("assume_static_by_default", False)]
    )
    setattr(config, name, value)


STEPS = [
    *(seed, draw, compile_with_inductor, backend_draws, backend_sets, trace, record, jit, export),
    *(eager_operator, count_flops, import_more, pickle_something, save_and_load, set_globally),
    *(assign, compile_module, compile_module, checkpoint, checkpoint, *[compile_function] * 5),
]
STEPS += [swap_weights, forward_mode, mixed_precision, scope_a_dtype, choose_kernels, map_a_file]
STEPS += [export_with_state, profile, with_mocks, interrupt, finalize, fork]
STEPS += [derive_weights, train_in_a_precision, draft, pool_buffers, parallel_context]
STEPS += [export_with_hooks, swap_shared_tables, build_from_numpy_scalars, backward_under_a_dtype]
BLOCKS = {
    "force_eager": lambda: torch.compiler.set_stance("force_eager"),
    "fail_on_recompile": lambda: torch.compiler.set_stance("fail_on_recompile"),
    "patch": lambda: config.patch(cache_size_limit=1, automatic_dynamic_shapes=False),
    "error_on_graph_break": lambda: torch._dynamo.error_on_graph_break(True),
    "early_stop": lambda: checkpointing.set_checkpoint_early_stop(False),
    "cached": parametrize.cached,
    "sdpa": lambda: attention.sdpa_kernel(attention.SDPBackend.MATH),
    "flags": lambda: torch.backends.mkldnn.flags(enabled=False),
    "safe_globals": lambda: torch.serialization.safe_globals([range, slice]),
}


def settings():
    matmul = torch.backends.cuda.matmul
    return {
        "dtype": str(torch.get_default_dtype()),
        "determinism": torch.are_deterministic_algorithms_enabled(),
        "tf32": getattr(matmul, "fp32_precision" if torch.__version__ >= "2.9" else "allow_tf32"),
        "kernels": [torch.backends.mkldnn.enabled, torch.backends.cuda.flash_sdp_enabled()],
        "cudnn": [torch.backends.cudnn.enabled, torch.backends.cudnn.benchmark],
        "anomaly detection": torch.is_anomaly_enabled(),
        "compiling": [torch.compiler.is_compiling(), torch.fx._symbolic_trace.is_fx_tracing()],
        "stance": repr(getattr(torch._dynamo.eval_frame, "_stance", None)),
        "config": {key: repr(getattr(config, key)) for key in OPTIONS},
        "filters": [str(entry[1]) for entry in warnings.filters if "trace" in str(entry[1])],
        "python": [repr(max), repr(math.pow), repr(type(math)), repr(type(warnings.filters))],
    }


OPTIONS = ["cache_size_limit", "assume_static_by_default", "automatic_dynamic_shapes", "verbose"]
