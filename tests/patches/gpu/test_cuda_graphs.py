"""The races of cuda_graphs, its checks for harm and its known limits."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from unittest import mock

import torch

from fxtl_autopatch._patches.gpu.cuda_graphs.race import tree_manager
from fxtl_autopatch._races.harness import (
    TIMEOUT,
    Gate,
    Worker,
    during,
    expect,
)
from fxtl_autopatch._races.work import X
from patches.scenarios import Scenarios

scenarios = Scenarios("cuda_graphs")


@scenarios.race("another thread's call")
def compiled_call_in_another_thread():
    compiled = torch.compile(lambda t: t + 1, backend="eager")
    compiled(X)
    manager = tree_manager()
    Worker(lambda: compiled(X)).result()
    expect(not manager.can_start_new_generation(), "another thread's call freed live outputs")
    compiled(X)
    expect(manager.can_start_new_generation(), "a thread's own call was ignored")


@scenarios.harmless()
def worker_follows_the_main_threads_steps():
    torch.compiler.cudagraph_mark_step_begin()
    manager = Worker(tree_manager).result()
    expect(not Worker(manager.can_start_new_generation).result(), "a step began by itself")
    torch.compiler.cudagraph_mark_step_begin()
    expect(Worker(manager.can_start_new_generation).result(), "the main thread's step was ignored")


@scenarios.harmless()
def worker_that_once_marked_a_step_follows_its_submitters():
    mark = torch.compiler.cudagraph_mark_step_begin
    with ThreadPoolExecutor(1) as pool:

        def ask(function):
            return pool.submit(function).result(TIMEOUT)

        mark(), ask(mark)
        manager = ask(tree_manager)
        expect(ask(manager.user_invoked_mark_step), "an earlier task's step was forgotten")
        expect(not ask(manager.can_start_new_generation), "a step began by itself")
        mark()
        expect(ask(manager.can_start_new_generation), "the submitter's step was ignored")


@scenarios.harmless()
def step_goes_on_in_another_submitters_task():
    def first_half():
        torch.compiler.cudagraph_mark_step_begin()
        return pool.submit(tree_manager).result(TIMEOUT)

    torch.compiler.cudagraph_mark_step_begin()
    with ThreadPoolExecutor(1) as pool:
        second_half = pool.submit(Worker(first_half).result().can_start_new_generation)
        expect(not second_half.result(TIMEOUT), "a step began by itself")


@scenarios.race("the submitter's step")
def task_that_marks_a_step_keeps_it():
    turn = Barrier(2, timeout=TIMEOUT)

    def task():
        torch.compiler.cudagraph_mark_step_begin()
        manager = tree_manager()
        turn.wait(), turn.wait()
        expect(not manager.can_start_new_generation(), "the submitter's step freed live outputs")

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(task)
        turn.wait()
        torch.compiler.cudagraph_mark_step_begin()
        turn.wait()
        future.result(TIMEOUT)


@scenarios.race("another device's stream")
def each_thread_captures_on_the_device_of_its_first_capture():
    device = mock.Mock(return_value=0)

    def stream(index=None):
        return mock.Mock(device_index=device() if index is None else index)

    def capture(*indices):
        return [
            torch.cuda.graph(None).capture_stream.device_index for device.return_value in indices
        ]

    with mock.patch.multiple(torch.cuda, Stream=stream, stream=mock.Mock(), current_device=device):
        used = capture(0, 1), Worker(lambda: capture(1, 0)).result()
    expect(used == ([0, 0], [1, 1]), "a capture used another device's stream")


@scenarios.race("two captures")
def captures_take_turns():
    from torch._inductor import compile_fx

    inside, gate = [], Gate()

    class Inputs(list):
        def __len__(self):  # the first thing that a capture asks of them
            inside.append(None)
            gate.stop()
            expect(len(inside) == 1, "two captures ran at once")
            inside.pop()
            raise KeyError

        __iter__ = __getitem__ = lambda self, *index: len(self)

    def capture():
        try:
            compile_fx.cudagraphify_impl(None, Inputs(), [0])
        except KeyError:
            pass

    during(gate, capture, capture, may_wait=True)
