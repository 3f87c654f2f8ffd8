"""Races between the features that spread a model over ranks, or over a GPU and its host."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch

from .harness import Gate, Skip, during, expect, need, same, scenario
from .work import X, inside


def module(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        raise Skip(f"this torch has no {name}") from None


def first_of_two_ranks() -> Any:
    """Sets up a process group whose collectives do nothing, and returns torch.distributed."""
    distributed = torch.distributed
    if not distributed.is_available():
        raise Skip("this torch has no torch.distributed")
    from torch.testing._internal.distributed.fake_pg import FakeStore

    distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    return distributed


@scenario("collectives", "put off")
def collective_beside_anothers_batch() -> None:
    distributed = first_of_two_ranks()
    gate, world = Gate(), distributed.distributed_c10d._world

    def reduce() -> bool:
        distributed.all_reduce(X.clone())
        return sum(map(len, world.pg_coalesce_state.values())) > 1

    @inside
    @contextmanager
    def batching() -> Iterator[None]:
        with distributed.distributed_c10d._coalescing_manager():
            distributed.all_reduce(X.clone())
            yield

    expect(not during(gate, batching(gate), reduce)[1], "an all_reduce was put off")


def context_parallel() -> Any:
    """Returns a function that makes a block of it."""
    mesh = first_of_two_ranks().device_mesh.init_device_mesh("cpu", (2,))
    block = need(module("torch.distributed.tensor.experimental"), "context_parallel")
    return lambda: block(mesh, buffers=[torch.ones(1, 8)], buffer_seq_dims=[1])


def attend() -> Any:
    x = torch.arange(32.0).reshape(1, 1, 4, 8).sin()
    return torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)


@scenario("context_parallel", "spread over|sharding strategy")
def attention_beside_context_parallelism() -> None:
    gate, alone = Gate(), attend()
    found = during(gate, inside(context_parallel())(gate), attend)[1]
    expect(same(found, alone), "attention was spread over the ranks")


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
