"""Inductor's warm-ups and captures take turns, each on its own graph's GPU, and free nothing that
another thread's graph holds.

A captured matmul holds the address of cuBLAS's workspace. Inductor frees the workspaces of all
threads and GPUs before and after each warm-up or capture, so that none is left in its graphs' own
pool of memory. Beside the graphs of others, the same is achieved by making this thread's workspaces
beforehand, outside that pool.
"""

import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from fxtl_autopatch._state.company import others_may_compute
from fxtl_autopatch._state.locks import Lock
from fxtl_autopatch._state.slots import Slot

WARM_UPS = Lock()
in_trees = Slot(False)  # whether Inductor's trees of graphs are at work in this thread

_other_graphs: "weakref.WeakSet[Any]" = weakref.WeakSet()  # those that are not part of a tree
_workspaces_are_kept = False  # for good, since from then on the trees' graphs hold them too


@contextmanager
def at_work_on(gpu: int) -> Iterator[None]:
    """Torch would synchronize the current GPU, which may be another thread's."""
    with in_trees.set_to(True), torch.cuda.device(gpu) if others_may_compute() else nullcontext():
        yield


def note_graph(graph: Any) -> Any:
    """A warm-up that is under way will end by freeing the workspaces, so the graph waits for it."""
    if in_trees.get():
        return graph
    _other_graphs.add(graph)
    if WARM_UPS.is_held_elsewhere() and not torch.cuda.is_current_stream_capturing():
        with WARM_UPS.mutex():
            pass
    return graph


def workspaces(stream: Any, freeing: AbstractContextManager[None]) -> AbstractContextManager[None]:
    global _workspaces_are_kept
    if not (_workspaces_are_kept or (_other_graphs and others_may_compute())):
        return freeing
    _workspaces_are_kept = True
    with torch.cuda.stream(stream):
        matrix = torch.empty(16, 16, dtype=torch.float32, device=stream.device)
        torch.mm(matrix, matrix)  # for cuBLAS
        torch.addmm(matrix[0], matrix, matrix)  # and for cuBLASLt
    return nullcontext()
