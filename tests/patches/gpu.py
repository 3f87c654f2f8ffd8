"""Further races with what torch keeps for a GPU. Real code on stand-in data."""

import importlib.util
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch

from fxtl_autopatch._patches.gpu.cuda_graphs.race import tree_manager
from fxtl_autopatch._patches.gpu.data_parallel.race import ORDERS, Net, like_the_uncompiled_model
from fxtl_autopatch._races.harness import (
    Counting,
    Gate,
    Skip,
    Worker,
    crossed,
    during,
    expect,
    scenario,
)
from fxtl_autopatch._races.work import X


@scenario("cuda_graphs", "another thread's call")
def compiled_call_in_another_thread():
    compiled = torch.compile(lambda t: t + 1, backend="eager")
    compiled(X)
    manager = tree_manager()
    Worker(lambda: compiled(X)).result()
    expect(not manager.can_start_new_generation(), "another thread's call freed live outputs")
    compiled(X)
    expect(manager.can_start_new_generation(), "a thread's own call was ignored")


@scenario("(unharmed)")
def worker_follows_the_main_threads_steps():
    torch.compiler.cudagraph_mark_step_begin()
    manager = Worker(tree_manager).result()
    expect(not Worker(manager.can_start_new_generation).result(), "a step began by itself")
    torch.compiler.cudagraph_mark_step_begin()
    expect(Worker(manager.can_start_new_generation).result(), "the main thread's step was ignored")


@scenario("cuda_graphs", "another device's stream")
def each_thread_captures_on_the_device_of_its_first_capture():
    device = mock.Mock(return_value=0)

    def stream(index=None):
        return mock.Mock(device_index=device() if index is None else index)

    def capture(*indices):
        return [
            torch.cuda.graph(None).capture_stream.device_index for device.return_value in indices
        ]

    with mock.patch.multiple(torch.cuda, Stream=stream, stream=mock.Mock(), current_device=device):
        used = capture(0, 1), Worker(lambda: capture(1, 0)).result()
    expect(used == ([0, 0], [1, 1]), "a capture used another device's stream")


@scenario("cuda_graphs", "two captures")
def captures_take_turns():
    from torch._inductor import compile_fx

    inside, gate = [], Gate()

    class Inputs(list):
        def __len__(self):  # the first thing that a capture asks of them
            inside.append(None)
            gate.stop()
            expect(len(inside) == 1, "two captures ran at once")
            inside.pop()
            raise KeyError

        __iter__ = __getitem__ = lambda self, *index: len(self)

    def capture():
        try:
            compile_fx.cudagraphify_impl(None, Inputs(), [0])
        except KeyError:
            pass

    during(gate, capture, capture, may_wait=True)


@scenario("autotuning", "two threads tuned")
def first_launches_of_an_inductor_kernel():
    if importlib.util.find_spec("triton") is None:
        raise Skip("Triton is not installed")
    from torch._inductor.runtime.hints import DeviceProperties, HeuristicType
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner
    from triton import Config

    def kernel():
        pass

    def launcher_for(config):
        def launcher(*args, stream):
            pass

        facts = dict.fromkeys(["cache_hash", "store_cubin", "n_regs", "n_spills", "shared"], 0)
        vars(launcher).update(facts, config=config)
        return launcher

    def bench(launcher, *args, **kwargs):
        timed.append(launcher)
        gate.stop()
        return 1.0

    kernel.arg_names, kernel.fn, kernel.src = [], kernel, ""
    configs, timed, gate = [Config({"XBLOCK": size}) for size in (64, 128)], [], Gate()
    device = DeviceProperties(type="cuda", index=0, multi_processor_count=1, cc=90)
    meta = {"device": device, "signature": {}}
    tuner = CachingAutotuner(kernel, meta, configs, None, [], False, HeuristicType.POINTWISE)
    tuner.launchers, tuner.bench = list(map(launcher_for, configs)), bench
    during(gate, lambda: tuner.run(stream=0), lambda: tuner.run(stream=0), may_wait=True)
    expect(len(timed) == 2, "two threads tuned one kernel at once")


@scenario("autotuning", "another's values|not a mapping|KeyError")
def two_threads_tune_a_kernel_that_works_in_place():
    if importlib.util.find_spec("triton") is None:
        raise Skip("Triton is not installed")
    import triton

    def add_one(x, gate, **options):
        x += 1
        gate.stop()

    def time_once(launch, quantiles):
        return launch() or [1.0, 1.0, 1.0]

    configs = [triton.Config({"BLOCK": size}) for size in (32, 64)]
    tuning = triton.autotune(configs, key=[], restore_value=["x"], do_bench=time_once)
    kernel = tuning(SimpleNamespace(arg_names=["x", "gate"], fn=add_one, run=add_one))
    tensors = torch.zeros(1), torch.full((1,), 100.0)
    crossed(*(lambda gate, x=x: partial(kernel.run, x, gate) for x in tensors))
    expect([x.item() for x in tensors] == [1, 101], "a tensor got another's values")


@scenario("random_state", "another GPU's generator")
def compile_leaves_another_gpus_generator_alone():
    """The current device is a GPU on which another thread draws. The graph is not on it."""
    state, gate, reads = torch.zeros(1), Gate(), []
    cuda = {
        "is_available": lambda: True,
        "is_current_stream_capturing": lambda: False,
        "get_rng_state": lambda: reads.append(gate.reached) or state.clone(),
        "set_rng_state": state.copy_,
    }
    compiled = torch.compile(lambda t: t + 1, backend=Counting(gate))
    torch.compile(lambda t: t + 2, backend="eager")(X)  # fills the caches that ask for a GPU
    no_streams = mock.patch.object(getattr(torch, "accelerator", mock.Mock()), "is_available", bool)
    with mock.patch.multiple(torch.cuda, **cuda), no_streams:
        during(gate, lambda: compiled(X), lambda: state.add_(1))
    expect(state == 1, "another GPU's generator was rewound")
    expect(reads and not any(reads), "a read that stock does not make can deadlock with the thread")


def layers():
    return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh())


@scenario("data_parallel", "Error in replica")
def replicas_of_a_compiled_model():
    for make in (Net, layers):
        torch.compiler.reset()
        like_the_uncompiled_model(make(), ORDERS["inner"])


@scenario("data_parallel", "ran eagerly")
def replicas_of_a_compiled_data_parallel():
    for make in (Net, layers):
        torch.compiler.reset()
        like_the_uncompiled_model(make(), ORDERS["outer"])


@scenario("data_parallel", "another's weights")
def replicas_with_a_compiled_forward():
    like_the_uncompiled_model(Net(), ORDERS["forward"])


@scenario("data_parallel", "Error in replica")
def replicas_with_a_compiled_part():
    def with_compiled_part(model, wrap, **options):
        return wrap(torch.nn.Sequential(torch.compile(model, **options), torch.nn.Identity()))

    like_the_uncompiled_model(Net(), with_compiled_part)


@scenario("data_parallel", "ran eagerly|Failed running call_module")
def replicas_inside_a_compiled_function():
    def in_a_function(model, wrap, **options):
        parallel = wrap(model)
        return torch.compile(lambda x: parallel(x), **options)

    like_the_uncompiled_model(Net(), in_a_function)
