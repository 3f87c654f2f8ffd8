"""The race that `fxtl-autopatch check` runs for offload_pool."""

from typing import Any
from unittest import mock

import torch

from fxtl_autopatch._races.harness import Gate, during, expect, need, scenario
from fxtl_autopatch._races.ranks import module


@scenario("offload_pool", "another thread's buffer|its own was not reused")
def offloading_in_two_threads() -> None:
    pool, gate = module("torch._functorch._activation_offloading.offload_ops"), Gate()

    need(pool, "pinned_memory_pool")

    def offload(gate: Gate) -> Any:
        with pool.pinned_memory_pool():
            pool._pool_free(buffer := pool._maybe_pool_alloc(4, torch.float32))
            gate.stop()
            expect(pool._maybe_pool_alloc(4, torch.float32) is buffer, "its own was not reused")
        return buffer

    with mock.patch("torch.empty", lambda size, **_: torch.zeros(size)):  # pinning needs a GPU
        first, second = during(gate, lambda: offload(gate), lambda: offload(Gate(armed=False)))
    expect(first is not second, "it was given another thread's buffer")
