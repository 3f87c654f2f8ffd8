"""What a long run leaves behind: a million warm calls, 10,000 threads and 10,000 tasks."""

import gc
import json
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
import torch._dynamo
from torch.nn.attention import SDPBackend, sdpa_kernel

BATCHES = [torch.ones(rows) for rows in (2, 4, 8, 16)]


def function(x: torch.Tensor) -> torch.Tensor:
    return x.sin()


compiled = torch.compile(function, backend="eager", dynamic=False)
pool = ThreadPoolExecutor(4)


def request(number: int) -> None:
    torch.manual_seed(number)
    torch._dynamo.config.verbose = False
    with sdpa_kernel(SDPBackend.MATH), torch._dynamo.config.patch(verbose=False):
        compiled(BATCHES[number % 4] + torch.rand(()))


def calls(count: int) -> None:
    def serve(first: int) -> None:
        for number in range(count // 4):
            compiled(BATCHES[(first + number * number // 3) % 4])

    list(pool.map(serve, range(4)))


def threads(count: int) -> None:
    for number in range(count):
        (thread := threading.Thread(target=request, args=(number,))).start()
        thread.join()


def tasks(count: int) -> None:
    list(pool.map(request, range(count)))


def cost_of_a_read() -> float:
    start = time.thread_time()
    for _ in range(2000):
        torch._dynamo.config.verbose  # noqa: B018
    return time.thread_time() - start


def state() -> tuple[int, int, float]:
    gc.collect()
    entries = torch._C._dynamo.eval_frame._debug_get_cache_entry_list(function.__code__)
    cost = pool.submit(lambda: min(cost_of_a_read() for _ in range(20))).result()
    return len(gc.get_objects()), len(entries), cost


def growth(work: Callable[[int], None], count: int) -> list[float]:
    work(count // 10)  # to let caches fill
    before = state()
    work(count)
    after = state()
    return [after[0] - before[0], after[1] - before[1], after[2] / before[2]]


if __name__ == "__main__":
    for batch in BATCHES:
        compiled(batch)
    jobs = {"warm calls": (calls, 10**6), "threads": (threads, 10**4), "tasks": (tasks, 10**4)}
    print(json.dumps({f"{job[1]:,} {name}": growth(*job) for name, job in jobs.items()}))
