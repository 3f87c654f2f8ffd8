"""Programs that are right on stock. Each returns what it sees, which patched must not change."""

import asyncio
import builtins
import contextlib
import copy
import importlib
import math
import pickle
import random
import shutil
import tempfile
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import torch
import torch.fx._symbolic_trace as st
from torch import nn
from torch._dynamo import config
from torch._dynamo.testing import rand_strided
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from fxtl_autopatch._patches.loading.safe_globals.race import Settings, loads_settings
from fxtl_autopatch._races import work
from fxtl_autopatch._races.harness import (
    TIMEOUT,
    Counting,
    Gate,
    Skip,
    Worker,
    during,
    need,
    scenario,
    targets,
)
from fxtl_autopatch._races.work import Net, X

alone = scenario("(alone)")
CALL, GETATTR = nn.Module.__call__, nn.Module.__getattr__


def error_of(function):
    try:
        function()
    except Exception as error:
        return type(error).__name__, str(error)
    return "no error"


def in_a_trace(probe):
    seen = []
    torch.fx.symbolic_trace(lambda x: (seen.append(probe()), x)[1])
    return seen[0]


@alone
def nested_trace_errors():
    compiled = torch.compile(lambda t: t.exp(), backend="aot_eager")

    def gradient(x):
        return torch.autograd.grad(checkpoint(compiled, x, use_reentrant=False).sum(), x)

    errors = [
        error_of(lambda: torch.fx.symbolic_trace(lambda x: compiled(x))),
        error_of(lambda: make_fx(gradient)(X.clone().requires_grad_())),
    ]
    assert all("symbolically trace a dynamo-optimized" in text for _, text in errors)
    with config.patch(error_on_nested_fx_trace=False):
        return errors, torch.fx.symbolic_trace(lambda x: compiled(x)).code


@alone
def private_flags():
    def flip():
        with mock.patch.object(st, "_is_fx_tracing_flag", False):
            inside = st.is_fx_tracing()
        return inside, st._is_fx_tracing_flag

    need(st, "_is_fx_tracing_flag")
    with mock.patch.object(torch.compiler, "_is_compiling_flag", True):
        compiling = torch.compiler.is_compiling()
    return (
        in_a_trace(flip),
        compiling,
        torch.compiler.is_compiling(),
        "_is_fx_tracing_flag" in dir(st),
    )


@alone
def compiled_code_reads_isolated_state():
    def function(t):
        flags = st.is_fx_tracing(), torch.compiler.is_compiling()
        return t + 1, flags, getattr(st, "_is_fx_tracing_flag", None)

    counting = Counting()
    compiled = torch.compile(function, backend=counting)
    return compiled(X)[1:], compiled(X)[1:], len(counting.graphs)


@alone
def own_patcher_and_saved_originals():
    with st._Patcher() as patcher:
        patcher.patch_method(nn.Module, "__call__", lambda m, x: -CALL(m, x), deduplicate=False)
        negated = nn.Sequential(nn.ReLU(), nn.Identity())(X).tolist(), len(patcher.patches_made)
    return negated, nn.Module.__call__ is CALL is st._orig_module_call


@alone
def replaced_module_call():
    def lean(module, *args):
        return module.forward(*args)

    with mock.patch.object(nn.Module, "__call__", lean):
        return torch.fx.symbolic_trace(Net()).code, nn.Module.__call__ is lean


@alone
def nested_and_recursive_traces():
    class Recursive(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def forward(self, x, depth=2):
            inner.append(torch.fx.symbolic_trace(Net()).code)
            return self(self.net(x), depth - 1) if depth else x * math.sqrt(x.size(0))

    inner = []
    try:
        graph = torch.fx.symbolic_trace(nn.Sequential(Recursive())).graph
    except KeyError as error:  # the oldest versions cannot trace a module that calls itself
        return inner, repr(error)
    return inner, [(str(n.target), list(n.meta.get("nn_module_stack", ()))) for n in graph.nodes]


@alone
def real_values_inside_a_trace():
    def compute():
        with revert():
            return nn.ReLU()(X).tolist()

    revert = need(st, "_maybe_revert_all_patches")
    return in_a_trace(compute)


@alone
def recorded_stack_traces():
    tracer = torch.fx.Tracer()
    tracer.record_stack_traces = True
    graph = tracer.trace(nn.Sequential(Net()))
    exported = torch.export.export(nn.Sequential(Net()), (X,), strict=False).graph
    innermost = [(n.stack_trace or "").split("File")[-1] for n in graph.nodes if "call" in n.op]
    return innermost, [n.stack_trace for n in exported.nodes]


@alone
def control_flow_under_make_fx():
    return make_fx(lambda v: torch.cond(v.sum() > 0, torch.sin, torch.cos, (v,)))(X).code


@alone
def export_with_builtins():
    class Clipped(nn.Module):
        def forward(self, x):
            return x * math.pow(max(x.shape[0], 1), 2)

    program = torch.export.export(Clipped(), (X,), strict=False)
    return targets(program.graph), targets(program.run_decompositions().graph)


@alone
def config_patches():
    patch = config.patch(verbose=True)
    with patch:
        twice = error_of(lambda: [patch.__enter__(), patch.__exit__(None, None, None)])
        config.verbose, config.suppress_errors = "inner", True
        inside = config.verbose, copy.deepcopy(config.get_config_copy())["verbose"]
    missing = error_of(config.patch(no_such_option=1).__enter__)
    saved = pickle.loads(torch._functorch.config.save_config())
    return twice, inside, config.verbose, config.suppress_errors, missing, len(saved)


@alone
def stances():
    set_stance, seen = need(torch.compiler, "set_stance"), []

    def look():
        seen.append(torch._dynamo.eval_frame._stance.stance)

    kept = set_stance("force_eager")
    look()
    set_stance("fail_on_recompile")
    with kept:
        set_stance("eager_on_recompile")
        look()
    look()
    set_stance("force_eager")(look)()
    look()
    return seen


@alone
def tasks_of_one_thread_share_its_state():
    async def main():
        with torch.fx.traceback.preserve_node_meta():
            return await asyncio.create_task(look())

    async def look():
        return torch.fx.traceback.has_preserved_node_meta()

    return asyncio.run(main())


@alone
def backend_cannot_leak_a_setting():
    def backend(graph, inputs):
        torch.use_deterministic_algorithms(True)
        return graph.forward

    torch.compile(lambda t: t + 1, backend=backend)(X)
    return [torch.are_deterministic_algorithms_enabled()]


def stream_around(backend, neighbour, function=lambda t: t.sin() * random.random()):
    """The seeded numbers that follow a compile, with another thread alive that draws none."""
    stop, started = threading.Event(), threading.Event()

    def live():
        started.set()
        neighbour(stop)

    threading.Thread(target=live, daemon=True).start()
    assert started.wait(TIMEOUT)
    drawn = []
    for _ in ("cold cache", "warm cache"):
        torch.compiler.reset()
        torch.manual_seed(0)
        random.seed(0)
        torch.compile(function, backend=backend)(X)
        drawn.append((torch.rand(2).tolist(), random.random()))
    stop.set()
    return drawn


def idle(stop):
    stop.wait(TIMEOUT)


def ticking(stop):
    while not stop.wait(0.001):
        pass


def benchmarking(graph, inputs):
    rand_strided((4,), (1,))
    return graph.forward


def drawing(graph, inputs):
    torch.rand(3), random.random()
    return graph.forward


scenario("(alone)", name="seeded_stream_beside_idle_thread")(partial(stream_around, drawing, idle))
scenario("(alone)", name="seeded_stream_beside_busy_thread")(
    partial(stream_around, benchmarking, ticking)
)


@alone
def seeded_stream_under_inductor():
    if not shutil.which("g++"):
        raise Skip("Inductor needs a C++ compiler")
    with tempfile.TemporaryDirectory() as cache, contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict("os.environ", TORCHINDUCTOR_CACHE_DIR=cache))
        stack.enter_context(torch._inductor.config.patch({"cpp.vec_isa_ok": False}))
        # Matrix products need no C++ build, which keeps this quick.
        return stream_around("inductor", ticking, lambda t: (t @ t.T, random.random()))


@alone
def warm_call_is_no_recompile_under_a_first_stance():
    set_stance = need(torch.compiler, "set_stance")
    inner = torch.compiler.disable(lambda t: t.cos())
    compiled = torch.compile(lambda t: inner(t.sin()) + 1, backend="eager")
    compiled(torch.ones(2))
    with set_stance("fail_on_recompile"):
        return compiled(torch.ones(2)).tolist()


def _lazy_model_beside(neighbour):
    model = nn.Sequential(nn.LazyLinear(4), nn.Dropout(0.5))
    return stream_around("aot_eager", neighbour, model)


scenario("(alone)", name="lazy_module_beside_busy_thread")(partial(_lazy_model_beside, ticking))


@alone
def own_draws_are_undone_beside_busy_thread():
    threading.Thread(target=ticking, args=(threading.Event(),), daemon=True).start()
    torch.manual_seed(0)
    with torch._dynamo.utils.preserve_rng_state():
        torch.rand(3)
        Worker(int).result()
    return torch.rand(2).tolist()


@alone
def cuda_graph_warm_up_is_undone():
    """Only the capture is a stand-in. Like the real one, it runs the model first."""
    from torch._inductor import compile_fx

    def capture(model, inputs, *args, **kwargs):
        model(inputs)
        Worker(int).result()
        return model

    facts = {"device_index": 0, "stack_traces": [], "is_backward": False, "is_inference": False}
    compile_fx.cudagraphify_impl = capture
    with torch._inductor.config.patch({"triton.cudagraph_trees": False}):
        graphed = compile_fx.cudagraphify(lambda inputs: torch.rand(2), [X], **facts)
    torch.manual_seed(0)
    return graphed([X]).tolist()


@alone
def warnings_keep_their_places():
    class Warns(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: gradient)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        Warns.apply(X.clone().requires_grad_()).sum().backward(create_graph=True)  # from C++
        for name in [key for key, e in config._config.items() if getattr(e, "deprecated", 0)][:1]:
            config._config[name]._deprecation_warned = False
            setattr(config, name, config._config[name].default)
    assert caught
    return [warning.filename for warning in caught]


@alone
def python_itself_while_others_trace():
    def parts():
        functions = importlib._bootstrap._get_module_lock, random.setstate
        functions += (threading.Thread.run,)
        keys = {type(key) for module in (builtins, math) for key in vars(module)}
        return [function.__code__.co_filename for function in functions], keys

    config.cache_size_limit = 64
    gate = Gate()
    return during(gate, work.symbolic_trace(gate), parts)[1]


@alone
def guard_hooks_see_each_compile_once():
    compiles, failures = [], []
    hooks = {"guard_export_fn": compiles.append, "guard_fail_fn": failures.append}
    function = torch._dynamo.optimize("eager", dynamic=False, **hooks)(lambda t: t + 1)
    for size in (2, 3, 3, 2):
        function(torch.ones(size))
    return len(compiles), len(failures)


@alone
def explain_counts_each_graph_once():
    def broken(t):
        t = t + 1
        torch._dynamo.graph_break()
        return t * 2

    def function(t):
        return broken(t), broken(t.double()), broken(t.double())

    return torch._dynamo.explain(function)(X).graph_count


@alone
def forward_hands_work_to_threads():
    class FansOut(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.eye(4))

        def branch(self, x):
            return x @ self.weight.t() / math.sqrt(x.size(0))

        def forward(self, x):
            found = [pool.submit(self.branch, x).result(TIMEOUT)]
            found.append(pool.submit(lambda: self.weight.sum()).result(TIMEOUT))
            thread = threading.Thread(target=lambda: found.append(self.branch(x)))
            thread.start()
            thread.join(TIMEOUT)
            return found

    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result(TIMEOUT)
        model, submit = FansOut(), ThreadPoolExecutor.submit
        code = torch.fx.symbolic_trace(model).code
        real = pool.submit(lambda: type(model.weight)).result(TIMEOUT)
    return code, real, ThreadPoolExecutor.submit is submit


@alone
def task_outlasts_the_trace_that_began_it():
    began, ended, futures = threading.Event(), threading.Event(), []

    def task():
        began.set()
        ended.wait(TIMEOUT)
        return torch.compile(Net(), backend="eager")(X).shape

    with ThreadPoolExecutor(1) as pool:
        in_a_trace(lambda: (futures.append(pool.submit(task)), began.wait(TIMEOUT)))
        ended.set()
        return futures[0].result(TIMEOUT)


@alone
def safe_globals_in_one_thread():
    allowing, seen = need(torch.serialization, "safe_globals"), []
    with allowing([Settings]):
        seen.append(Settings in torch.serialization.get_safe_globals())
        torch.serialization.clear_safe_globals()
        seen.append(loads_settings())
    torch.serialization.add_safe_globals([Settings])
    seen.append(Worker(loads_settings).result())
    with allowing([Settings]):
        pass
    return [*seen, loads_settings()]


@alone
def saved_generator_state_is_whole():
    """One normal draw leaves a second in store, which is part of the state."""
    torch.manual_seed(5)
    torch.randn(1), torch.randn(1, dtype=torch.float64)
    state = torch.get_rng_state()
    with torch.device("meta"), torch._subclasses.FakeTensorMode():
        under_modes = torch.get_rng_state()
    equal = [torch.equal(state, s) for s in (under_modes, torch.default_generator.get_state())]
    draws = [torch.randn(1).item(), torch.randn(1, dtype=torch.float64).item()]
    torch.set_rng_state(state)
    return equal, draws, torch.randn(1).item(), torch.randn(1, dtype=torch.float64).item()


@alone
def generator_state_saved_in_compiled_code():
    def replay(x):
        state = torch.get_rng_state()
        first = x + torch.rand(4)
        torch.set_rng_state(state)
        with torch.random.fork_rng(devices=[]):
            second = x + torch.rand(4)
        return first, second

    seen = []
    for function, arguments in ((replay, [X]), (torch.get_rng_state, [])):
        for fullgraph in (False, True):
            torch.compiler.reset()
            torch.manual_seed(0)
            counting = Counting()
            with warnings.catch_warnings(record=True) as warned:
                warnings.simplefilter("always")
                try:
                    result = torch.compile(function, backend=counting, fullgraph=fullgraph)(
                        *arguments
                    )
                    seen.append([part.sum().item() for part in result[:2]])
                except Exception as error:
                    seen.append([type(error).__name__, str(error).partition("\n")[0]])
            seen += [
                [len(g.graph.nodes) for g in counting.graphs],
                [str(w.message) for w in warned],
            ]
    return seen


@scenario("(alone)")
def helper_compiles_code_that_sets_the_precision_inside_a_block():
    def function(t):
        torch.set_float32_matmul_precision("high")
        return t + 1

    def in_a_block():
        with torch.backends.mkldnn.flags(enabled=False):
            return Worker(lambda: torch.compile(function, backend="eager")(X)).result()

    return Worker(in_a_block).result().tolist(), torch.get_float32_matmul_precision()
