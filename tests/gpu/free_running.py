"""Threads capture, replay, upload, draw, synchronize, train and compile, in no fixed order.

python tests/gpus.py tests/gpu/free_running.py GPUS RUNS
"""

import faulthandler
import os
import random
import sys
import tempfile
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.utils.checkpoint

GPUS, RUNS, THREADS = int(sys.argv[1]), int(sys.argv[2]), 4


def double(x):
    return x.sin() * 2


def tasks(device, run):
    """The things that one thread does."""
    x, graphs = torch.ones(16, 16, device=device), []
    graphed = torch.compile(double, mode="reduce-overhead")

    def capture():
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(device), torch.cuda.graph(graph):
            graphs.append((graph, torch.dropout(x @ x, 0.5, True)))

    def replay():
        for graph, _ in graphs:
            graph.replay()

    def graph_callable():
        sample = x.clone().requires_grad_()
        with torch.cuda.device(device):
            torch.cuda.make_graphed_callables(double, (sample,))(sample).sum().backward()

    def train():
        torch.compiler.cudagraph_mark_step_begin()
        graphed(x.clone().requires_grad_()).sum().backward()

    def recompute():
        leaf = x.clone().requires_grad_()
        block = torch.nn.functional.dropout
        torch.utils.checkpoint.checkpoint(block, leaf, use_reentrant=True).sum().backward()

    def compile_anew():
        """Inductor times a product of this size, and each run has another."""
        size = 1025 + 2 * run
        a, b = (torch.empty(n, size, device=device, dtype=torch.bfloat16) for n in (2048, size))
        torch.compile(lambda a, b: a @ b, dynamic=False)(a, b)

    def upload():
        torch.ones(1 << 19).pin_memory().to(device).sum().item()

    def draw():
        torch.rand(4, device=device)

    def synchronize():
        torch.cuda.synchronize(device)

    often = [capture, replay, graph_callable, train, recompute, upload, draw, synchronize]
    x @ x  # cuBLAS cannot start inside a capture
    return [*often * 4, torch.cuda.empty_cache, torch.cuda.empty_cache, compile_anew]


def work(run, number):
    order = tasks(torch.device("cuda", number % GPUS), run)
    random.Random(f"{run} {number}").shuffle(order)
    try:
        for task in order:
            task()
    except Exception:  # the others may never end
        traceback.print_exc()
        os._exit(1)
    return Counter(task.__name__ for task in order)


cache = tempfile.TemporaryDirectory()  # a compile times nothing that it finds there
os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache.name
sys.setswitchinterval(1e-4)
torch._dynamo.config.recompile_limit = RUNS + 8
done = Counter()
for run in range(RUNS):
    faulthandler.dump_traceback_later(200, exit=True)
    with ThreadPoolExecutor(THREADS) as pool:
        done += sum(pool.map(work, [run] * THREADS, range(THREADS)), Counter())
print(f"{done['capture']} captures in {RUNS} runs")
