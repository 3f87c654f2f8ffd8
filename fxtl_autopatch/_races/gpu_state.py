"""Races with what torch and Triton keep for a GPU. Real code on stand-in data: none needs a GPU."""

import importlib.util
from types import SimpleNamespace
from typing import Any

import torch

from .harness import Gate, Skip, Work, Worker, crossed, expect, scenario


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


@scenario("autotuning", "lost its arguments")
def overlapping_triton_launches() -> None:
    if importlib.util.find_spec("triton") is None:
        raise Skip("Triton is not installed")
    triton = importlib.import_module("triton")
    tuner = object.__new__(triton.runtime.Autotuner)  # the constructor may need a GPU
    tuner.arg_names, tuner.configs = ["gate"], [triton.Config({})]

    def kernel(gate: Gate, **options: object) -> None:
        gate.stop()
        expect(tuner.nargs == {"gate": gate}, "a launch lost its arguments")

    def launching(gate: Gate) -> Work:
        return lambda: tuner.run(gate)

    tuner.fn = SimpleNamespace(run=kernel)
    crossed(launching, launching)
