"""The race that `fxtl-autopatch check` runs for cuda_captures."""

from typing import Any
from unittest import mock

import torch

from fxtl_autopatch._races.harness import Skip, Worker, expect, scenario


@scenario("cuda_captures", "forbade")
def capture_in_a_worker() -> None:
    """Torch's Python code, on a stand-in for the part that needs a GPU."""
    if not torch._C._has_cuda:
        raise Skip("this build of torch has no CUDA")
    begin = mock.Mock()
    without_gpu: Any = type("WithoutGpu", (torch._C._CUDAGraph,), {"capture_begin": begin})
    kind: Any = type("Graph", (torch.cuda.CUDAGraph, without_gpu), {})
    graph = torch._C._CUDAGraph.__new__(kind)
    vars(graph).update(_tracker=None, _capture_start_hooks={})
    cuda: Any = {"current_stream": object, "is_current_stream_capturing": lambda: True}
    with mock.patch.multiple(torch.cuda, current_device=int, **cuda):
        Worker(graph.capture_begin).result()
    mode = begin.call_args.kwargs["capture_error_mode"]
    expect(mode == "thread_local", "a capture forbade other threads to allocate")
