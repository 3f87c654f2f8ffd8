"""Further races with CUDA graphs. test_graphs.py runs each in a new process."""

import ctypes
import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from fxtl_autopatch._races.graphs_on_device import SPOILED, beside_a_capture, capture, upload
from fxtl_autopatch._races.harness import (
    TIMEOUT,
    Gate,
    Worker,
    during,
    expect,
    scenario,
    start,
    wait,
)
from fxtl_autopatch._races.on_device import calls_of, devices, together


class InBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, action):
        ctx.action = action
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.action()
        return gradient, None


@scenario("(unharmed)")
def modes_alone_or_named_are_kept():
    device = devices()[0]
    capture(device)
    for mode in ("global", "thread_local", "relaxed"):
        Worker(partial(capture, device, capture_error_mode=mode)).result()
    if modes := getattr(ctypes.CDLL(None), "fake_cuda_capture_modes", None):
        modes.restype = ctypes.c_char_p
        expect(modes() == b"0012", "a capture had another mode")


@scenario("(unharmed)")
def threads_that_a_capture_waits_for_go_on():
    """One that it starts, one that it joins, and one that captures on another GPU in step."""
    first, second = devices(2)
    done, go = threading.Event(), threading.Event()

    def helper():
        Worker(lambda: (capture_by_calls(second, int), done.set()))
        wait(done)

    def capture_by_calls(device, inside, **options):
        x, graph = tensors[device], torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream(device)):
            graph.capture_begin(**options)
            x.sin()
            inside()
            graph.capture_end()

    tensors = {device: torch.ones(4, device=device) for device in (first, second)}
    capture_by_calls(first, helper, capture_error_mode="thread_local")
    older = Worker(lambda: (wait(go), capture_by_calls(second, int)))
    capture_by_calls(first, lambda: (go.set(), older.result()), capture_error_mode="thread_local")

    def in_step(number):
        device = devices()[number]
        stream = torch.cuda.Stream(device)
        capture(device, barrier.wait, stream=stream, capture_error_mode="thread_local")

    barrier = threading.Barrier(2, timeout=TIMEOUT)
    together(in_step, 2)


@scenario("cuda_captures", SPOILED)
def other_gpus_wait_for_no_capture():
    second = devices()[1]
    beside_a_capture(partial(upload, second))
    beside_a_capture(partial(torch.cuda.synchronize, second))
    beside_a_capture(partial(torch.accelerator.synchronize, second))
    beside_a_capture(partial(torch.rand, 4, device=second))
    beside_a_capture(partial(torch.accelerator.synchronize, 0), may_wait=True)


@scenario("cuda_captures", SPOILED)
def replays_beside_a_capture():
    x, plain, drawing = torch.ones(4, device=devices()[0]), *(torch.cuda.CUDAGraph() for _ in "ab")
    for graph, function in ((plain, torch.sin), (drawing, torch.rand_like)):
        with torch.cuda.graph(graph):
            function(x)
    for graph in (plain, plain, drawing):
        beside_a_capture(graph.replay, may_wait=True)
    beside_a_capture(partial(upload, x.device))


@scenario("(unharmed)")
def failed_capture_holds_nobody_up():
    def fail():
        try:
            graph.capture_begin()  # for the second time
        except RuntimeError:
            gate.stop()

    gate, graph = Gate(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        torch.ones(4, device=devices()[0])
    during(gate, fail, torch.cuda.synchronize)


@scenario("cuda_captures", SPOILED)
def backward_that_waits_for_a_captured_backward():
    """The other backward synchronizes, on the one autograd thread that the GPU has."""
    device = devices()[0]

    def backward(x, action=int):
        torch.autograd.grad(InBackward.apply(x, action).sum(), x)

    def capturing(gate):
        x = torch.ones(4, device=device, requires_grad=True)
        return partial(capture, device, lambda: (gate.stop(), backward(x)))

    def begin_early():
        entered.set()
        wait(go)
        synchronize()

    def synchronize():
        synchronizing.set()
        torch.cuda.synchronize(device)

    for begins_first in (False, True):
        gate, (entered, go, synchronizing) = Gate(), (threading.Event() for _ in "abc")
        x = torch.ones(4, device=device, requires_grad=True)
        if begins_first:
            other = Worker(partial(backward, x, begin_early))
            wait(entered)
        capturer = start(capturing(gate), gate)
        if not begins_first:
            other = Worker(partial(backward, x, synchronize))
        go.set()
        wait(synchronizing)
        gate.opened.set()
        capturer.result(), other.result()


@scenario("cuda_captures", SPOILED)
def graphed_callable_beside_an_upload():
    device, gate = devices()[0], Gate()

    def layer(x):
        if torch.cuda.is_current_stream_capturing():
            gate.stop()
        return x.sin()

    x = torch.ones(8, device=device, requires_grad=True)
    graphing = partial(torch.cuda.make_graphed_callables, layer, (x,))
    during(gate, graphing, partial(upload, device))[0](x).sum().backward()
    expect(x.grad is not None, "the captured backward did not run")


@scenario("cuda_graphs", "was freed" if torch.__version__ < "2.15" else "")
def warm_up_beside_a_graph_that_holds_a_workspace():
    first, second = devices(2)

    def capture_matmul():
        torch.cuda.set_device(second)
        x, graph, stream = torch.ones(64, 64).cuda(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
        with torch.cuda.stream(stream):
            x @ x
        with torch.cuda.graph(graph, stream=stream):
            return graph, x, x @ x

    with ThreadPoolExecutor(1) as pool:
        _held = pool.submit(capture_matmul).result(TIMEOUT)
        before, replays = (
            torch.cuda.memory_allocated(second),
            calls_of(torch.cuda.CUDAGraph, "replay"),
        )
        model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64, False))
        step = torch.compile(model.to(first), mode="reduce-overhead")
        for _ in range(3):
            model.zero_grad()
            step(torch.ones(64, 64, device=first)).sum().backward()
    expect(torch.cuda.memory_allocated(second) == before, "a graph's workspace was freed")
    expect(len(replays) >= 4, "the step was not replayed")


@scenario("cuda_graphs", SPOILED)
def warm_up_on_the_second_gpu_without_set_device():
    """Nothing in the step may wait for, or spoil, a capture on the current GPU."""
    step = torch.compile(lambda x: x.sin(), mode="reduce-overhead")
    x = torch.ones(8, device=devices()[1])
    beside_a_capture(lambda: [step(x) for _ in range(3)], capture_error_mode="thread_local")


@scenario("cuda_graphs", "one address|overwritten|AssertionError")
def callers_share_no_graph():
    """In either pass, with trees and without, and under the backend `cudagraphs`."""
    no_trees = {"triton.cudagraphs": True, "triton.cudagraph_trees": False}

    def step(function):
        torch.compiler.cudagraph_mark_step_begin()
        x = torch.ones(8, device=devices()[0], requires_grad=True)
        y = function(x)
        return y, *torch.autograd.grad(y, x, torch.ones_like(y))

    for options in ({"mode": "reduce-overhead"}, {"options": no_trees}, {"backend": "cudagraphs"}):
        torch.compiler.reset()
        function = torch.compile(lambda x: x.sin(), **options)
        with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
            for _ in range(3):
                results = [pool.submit(step, function).result(TIMEOUT) for pool in (one, other)]
                addresses = {tensor.data_ptr() for pair in results for tensor in pair}
                expect(len(addresses) == 4, f"two results have one address with {options}")


@scenario("(unharmed)")
def compile_does_not_wait_for_inductors_capture():
    gate = Gate()

    @torch.library.custom_op("graphs::pause", mutates_args=())
    def pause(x: torch.Tensor) -> torch.Tensor:
        if torch.cuda.is_current_stream_capturing():
            gate.stop()
        return x.clone()

    pause.register_fake(torch.empty_like)
    step = torch.compile(lambda x: pause(x), mode="reduce-overhead")
    x, other = torch.ones(8, device=devices()[0]), torch.compile(lambda x: x.T)
    during(gate, lambda: [step(x) for _ in range(2)], partial(other, torch.ones(2, 2)))


def gpu_of_a_capture():
    return torch.cuda.graph(torch.cuda.CUDAGraph()).capture_stream.device


@scenario("(unharmed)")
def helper_of_another_gpus_thread_captures_on_the_first():
    def on_the_second():
        torch.cuda.set_device(second), gpu_of_a_capture()
        return Worker(gpu_of_a_capture).result()

    first, second = devices(2)
    found = gpu_of_a_capture(), Worker(on_the_second).result()
    expect(found == (first, first), "a helper's graph would be empty")


@scenario("(unharmed)")
def worker_that_chooses_no_gpu_captures_on_its_starters():
    torch.cuda.set_device(gpu := devices(2)[1])
    found = gpu_of_a_capture(), Worker(gpu_of_a_capture).result()
    expect(found == (gpu, gpu), "a worker's graph would be empty")


@scenario("(unharmed)")
def ended_threads_keep_no_graphs():
    def request():
        for _ in range(3):  # a warm-up, a capture and a replay
            step(x)

    step = torch.compile(lambda x: x.sin(), mode="reduce-overhead")
    x, threads, reserved = torch.ones(1 << 20, device=devices()[0]), [], []
    request()
    for _ in range(8):
        threads.append(thread := threading.Thread(target=request))
        thread.start(), thread.join(TIMEOUT)
        gc.collect(), torch.cuda.empty_cache()
        reserved.append(torch.cuda.memory_reserved())
    expect(reserved[-1] <= reserved[2], f"each request kept its memory: {reserved}")
