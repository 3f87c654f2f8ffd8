"""Threads that meet at a compile.

contention.py latency [lock] [frozen]    the slowest warm call while another thread recompiles
contention.py cold THREADS               the compiles made for five shapes
contention.py start THREADS              the seconds that takes, with the compiler loaded
"""

import gc
import json
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch


def latency(around_step: AbstractContextManager[object], *, frozen: bool) -> float:
    layer = torch.nn.TransformerEncoderLayer(64, 2, 128, 0.0, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
    recompiling = torch.compile(lambda t: model(t), backend="aot_eager", dynamic=False)
    warm, x = torch.compile(lambda t: t.sin() + 1, backend="aot_eager"), torch.ones(64)
    recompiling(torch.ones(2, 4, 64)), warm(x)
    if frozen:  # a full collection stops every thread, for longer the more objects it has to visit
        gc.freeze()

    def recompile() -> None:
        for length in (5, 6, 7):
            with around_step:
                recompiling(torch.ones(2, length, 64))
            time.sleep(0.05)  # lets the other thread have the lock between steps

    slowest = 0.0
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(recompile)
        while not other.done():
            start = time.perf_counter()
            with around_step:
                warm(x)
            slowest = max(slowest, time.perf_counter() - start)
            time.sleep(0.001)
        other.result()
    return slowest


def cold_start(threads: int) -> int:
    graphs, together = [], threading.Barrier(threads)

    def backend(graph: Any, inputs: Any) -> Any:
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(lambda t: t.sin() + 1, backend=backend, dynamic=False)

    def work(_: int) -> None:
        together.wait()
        for size in range(2, 7):
            compiled(torch.ones(size))

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, range(threads)))
    return len(graphs)


def start_time(threads: int) -> float:
    torch.compile(lambda t: t.cos(), backend="aot_eager")(torch.ones(2))
    start = time.perf_counter()
    cold_start(threads)
    return time.perf_counter() - start


if __name__ == "__main__":
    if sys.argv[1] == "cold":
        print(json.dumps(cold_start(int(sys.argv[2]))))
    elif sys.argv[1] == "start":
        print(json.dumps(start_time(int(sys.argv[2]))))
    else:
        around = threading.Lock() if "lock" in sys.argv else nullcontext()
        print(json.dumps(latency(around, frozen="frozen" in sys.argv)))
