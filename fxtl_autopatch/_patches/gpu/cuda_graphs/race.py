"""The race that `fxtl-autopatch check` runs for cuda_graphs."""

import importlib.util
from typing import Any

import torch

from fxtl_autopatch._races.harness import Worker, expect, scenario


def tree_manager() -> Any:
    """One that has just run a graph. The constructor would need a GPU."""
    manager = object.__new__(
        importlib.import_module("torch._inductor.cudagraph_trees").CUDAGraphTreeManager
    )
    manager.current_gen = manager.get_curr_generation()
    manager.running_forwards_with_pending_backwards = False
    return manager


@scenario("cuda_graphs", "freed live outputs")
def step_marked_in_another_thread() -> None:
    torch.compiler.cudagraph_mark_step_begin()
    manager = tree_manager()
    Worker(torch.compiler.cudagraph_mark_step_begin).result()
    expect(not manager.can_start_new_generation(), "another thread's step freed live outputs")
    torch.compiler.cudagraph_mark_step_begin()
    expect(manager.can_start_new_generation(), "a thread's own step was ignored")
