"""The race that `fxtl-autopatch check` runs for generator_lock."""

import gc
import threading
from queue import Empty, SimpleQueue

import torch

from fxtl_autopatch._races.harness import TIMEOUT, Work, Worker, expect, scenario

LOCKED = "a collection ran under the generator's lock"


_PATIENCE = 5  # seconds; `check` spends them on stock PyTorch, so TIMEOUT is too long


def at_each_collection(work: Work, meanwhile: Work) -> None:
    """Run `work` with a collection at each of its allocations, and call `meanwhile` in each."""
    thread, thresholds, kept = threading.get_ident(), gc.get_threshold(), []

    def collecting(phase: str, info: object) -> None:
        if phase == "stop" and threading.get_ident() == thread:
            meanwhile()
            kept.append([{n} for n in range(32)])  # so that the next allocation collects too

    gc.callbacks.append(collecting)
    gc.set_threshold(1, 2**30, 2**30)
    try:
        gc.collect(0)
        work()
    finally:
        gc.callbacks.remove(collecting)
        gc.set_threshold(*thresholds)
    expect(kept, "the collector never ran")


def draws_at_each_collection(work: Work) -> None:
    """A draw waits for the generator's lock without the GIL, so it shows what would deadlock."""
    asked: SimpleQueue[bool] = SimpleQueue()
    drawn: SimpleQueue[bool] = SimpleQueue()
    blocked, tensor = threading.Event(), torch.zeros(1)

    def draw() -> None:
        # As a C++ extension draws: past the kernels of random_streams, whose lock is harmless.
        past_kernels = torch._C.DispatchKeySet(torch._C.DispatchKey.BackendSelect)
        while asked.get(timeout=TIMEOUT):
            with torch._C._ExcludeDispatchKeyGuard(past_kernels):
                tensor.uniform_()
            drawn.put(True)

    def wait_for_a_draw() -> None:
        if not blocked.is_set():
            asked.put(True)
            try:
                drawn.get(timeout=_PATIENCE)
            except Empty:
                blocked.set()

    drawer = Worker(draw)
    at_each_collection(work, wait_for_a_draw)
    asked.put(False)
    drawer.result()
    expect(not blocked.is_set(), LOCKED)


@scenario("generator_lock", LOCKED)
def collection_during_get_rng_state() -> None:
    draws_at_each_collection(torch.get_rng_state)
