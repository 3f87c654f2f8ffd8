"""Races with what torch and Triton keep for a GPU. Real code on stand-in data: none needs a GPU."""

import importlib.util
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from .harness import Counting, Gate, Skip, Work, Worker, crossed, expect, need, scenario
from .work import X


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


@scenario("recompile_limits", "ran eagerly")
def devices_share_a_recompile_limit() -> None:
    """Dynamo guards on a device that is an argument, whether or not that device exists."""
    need(torch._dynamo.config, "recompile_limit")
    counting = Counting()
    function = torch.compile(lambda x, gpu: x + gpu.index, backend=counting, dynamic=False)
    for index in range(3):
        for size in range(2, 7):
            function(torch.ones(size), torch.device("cuda", index))
    expect(len(counting.runs) == 15, f"{15 - len(counting.runs)} of 15 calls ran eagerly")


@scenario("current_gpu", "another GPU's graph")
def graph_that_names_a_bare_cuda() -> None:
    need(torch._dynamo.source, "CallFunctionNoArgsSource")
    counting, gpu = Counting(), [0]
    placed = torch.compiler.allow_in_graph(lambda x, device: x + 1)
    function = torch.compile(lambda x: placed(x, "cuda"), backend=counting)
    two_gpus: dict[str, Any] = {"is_initialized": lambda: True, "device_count": lambda: 2}
    with mock.patch.multiple(torch.cuda, current_device=lambda: gpu[0], **two_gpus):
        for gpu[0] in (0, 1, 0):
            function(X)
    expect(len(counting.graphs) == 2, "a call ran another GPU's graph")
