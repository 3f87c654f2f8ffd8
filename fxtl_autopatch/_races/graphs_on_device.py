"""The races of `check --device` for CUDA graphs and for DataParallel."""

import copy
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import nn

from .._patches.gpu.cuda_captures import _claims
from .._patches.gpu.data_parallel.race import ORDERS, Net
from . import harness
from .harness import TIMEOUT, Gate, Skip, Work, during, expect, scenario
from .on_device import close, devices, kernels_compute, only_on_cuda, place_in_stream

SPOILED = "(?i)captur|the process died"


def _pause(stock: Callable[[], None] = _claims.pause) -> None:
    harness._tell_of_waiting()
    stock()


_claims.pause = _pause


def capture(device: Any, inside: Work = int, **options: Any) -> None:
    """Capture a graph that calls `inside()` halfway, and check its replay."""
    with torch.cuda.device(device):
        x, graph = torch.ones(64, device=device), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, **options):
            y = x * 2
            inside()
            y += 1
        graph.replay()
    expect(close(y, torch.full((64,), 3.0)), "a replay is wrong")


def beside_a_capture(work: Work, *, may_wait: bool = False, **options: Any) -> Any:
    gate = Gate()
    capturing = partial(capture, devices()[0], gate.stop, **options)
    return during(gate, capturing, work, may_wait=may_wait)[1]


def upload(device: Any) -> Any:
    return torch.ones(3 << 20).to(device).sum().item()


@scenario("cuda_captures", SPOILED)
def requests_beside_a_capture() -> None:
    only_on_cuda()
    for device in devices(2):
        beside_a_capture(partial(upload, device))
        for work in (torch.cuda.synchronize, lambda on: torch.rand(4, device=on), capture):
            beside_a_capture(partial(work, device), may_wait=True)
    beside_a_capture(torch.cuda.empty_cache, may_wait=True)


@scenario("autotuning", SPOILED)
def first_compile_beside_a_capture() -> None:
    """Inductor times this product, padded and not. The thread never sets its device."""
    only_on_cuda()
    first, second = devices(2)
    x, weight = (torch.ones(n, 1025, device=second, dtype=torch.bfloat16) for n in (2048, 1025))
    compiling = partial(torch.compile(lambda x, weight: x @ weight), x, weight)
    with tempfile.TemporaryDirectory() as os.environ["TORCHINDUCTOR_CACHE_DIR"]:
        beside_a_capture(compiling, may_wait=first == second, capture_error_mode="thread_local")


@scenario("cuda_graphs", "another's output|overwritten" if torch.__version__ < "2.13" else "")
def two_requests_to_one_graphed_model() -> None:
    only_on_cuda()
    model = torch.compile(lambda x: x * 2, mode="reduce-overhead")

    def request(value: float) -> Any:
        return model(torch.full((8,), value, device=devices()[0]))

    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
        for _ in range(3):  # a warm-up, a capture and a replay
            mine = one.submit(request, 1.0).result(TIMEOUT)
            theirs = other.submit(request, 2.0).result(TIMEOUT)
            apart = mine.data_ptr() != theirs.data_ptr() and close(mine, torch.full((8,), 2.0))
            expect(apart, "a request got another's output")


class _NetWithDropout(Net):
    def forward(self, x: Any) -> Any:
        return nn.functional.dropout(super().forward(x), 0.5)


@scenario("data_parallel", "replica|has no attribute")
def data_parallel_in_every_order() -> None:
    only_on_cuda()
    if (count := torch.cuda.device_count()) < 2:
        raise Skip("this needs two GPUs")
    if not kernels_compute():  # nor is there NCCL then, so tensors travel by plain copies
        comm = nn.parallel.comm
        comm.nccl.is_available = lambda tensors: False
        comm.broadcast_coalesced = torch.compiler.disable(
            lambda tensors, gpus, *_: [[t.detach().to(gpu) for t in tensors] for gpu in gpus]
        )
    gpus, graphs, runs = devices(min(count, 3)), [], []
    wrap = partial(nn.DataParallel, device_ids=gpus)

    def backend(graph: Any, inputs: Any) -> Any:
        graphs.append(run := torch._dynamo.lookup_backend("aot_eager")(graph, inputs))

        def counted(*args: Any) -> Any:
            runs.append({arg.device for arg in args})
            return run(*args)

        return counted

    def step(model: Any) -> tuple[Any, Any]:
        torch.manual_seed(5)
        model.zero_grad()
        model(torch.ones(2 * len(gpus), 4, device=gpus[0])).sum().backward()
        return [weight.grad for weight in model.parameters()], list(map(place_in_stream, gpus))

    model = _NetWithDropout().to(gpus[0])
    gradients, places = step(wrap(copy.deepcopy(model)))
    for order in ORDERS.values():
        torch.compiler.reset()
        graphs.clear()
        parallel = order(copy.deepcopy(model), wrap, backend=backend)
        for is_warm in (False, True):
            runs.clear()
            frames = torch._dynamo.utils.counters["frames"]
            before = frames["total"]
            found, reached = step(parallel)
            expect(sorted(runs, key=str) == [{gpu} for gpu in gpus], f"replicas ran on {runs}")
            expect(len(graphs) == len(gpus), "a replica compiled twice")
            expect(not is_warm or frames["total"] == before, "a warm step compiled")
            expect(reached == places, "a replica drew from another seed")
            right = all(map(close, found, gradients)) and len(found) == len(gradients)
            expect(right, "the replicas' gradients are wrong")
