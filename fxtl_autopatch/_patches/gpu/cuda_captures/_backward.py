"""A GPU has one autograd thread for all callers. If it waited for a capture, in the middle of one
caller's backward, the capture's own backward could never run. So while both are under way on one
GPU, the backward that begins later runs in the thread that calls it.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from fxtl_autopatch._state.jobs import Job
from fxtl_autopatch._state.threads import current_job

from ._claims import Capture, captures

_calls: dict[object, tuple[Job, Any]] = {}  # the caller and the outputs of each on those threads


def _may_run_on(gpu: int, outputs: Any) -> bool:
    with torch._C.DisableTorchFunction():
        gpus = {output.get_device() for output in outputs if getattr(output, "is_cuda", False)}
    return gpu in gpus or not gpus


def _could_block(capture: Capture, outputs: Any) -> bool:
    if not capture.needs_this_thread():
        return _may_run_on(capture.gpu, outputs)
    job, calls = current_job(), list(_calls.values())
    return any(caller is not job and _may_run_on(capture.gpu, theirs) for caller, theirs in calls)


@contextmanager
def clear_of_captures(outputs: Any) -> Iterator[None]:
    call = object()
    try:
        _calls[call] = current_job(), outputs
        if stays_here := any(each.by_hand and _could_block(each, outputs) for each in captures()):
            del _calls[call]
        with torch.autograd.set_multithreading_enabled(False) if stays_here else nullcontext():
            yield
    finally:
        _calls.pop(call, None)
