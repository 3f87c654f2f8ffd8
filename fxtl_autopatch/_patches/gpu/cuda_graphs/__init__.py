"""One thread's step overwrites the outputs of another's CUDA graphs, and captures that overlap
fail.

The step marks and the count of compiled calls are process-wide, so one thread's step lets another's
graphs overwrite outputs that are still in use, even on another GPU. Now each thread has its own
marks and count, and captures take turns. A capture runs on the GPU of its thread's first capture,
and each GPU has its own stream for that.
"""

import itertools
import threading
import weakref
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch

from fxtl_autopatch._errors import NotNeeded
from fxtl_autopatch._rewrite.edits import locked, prologue, require, substitute, surround, within
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state.locks import Lock
from fxtl_autopatch._state.threads import current_job, local, owner
from fxtl_autopatch._steps.patch import Patch

PATCH = Patch("a step overwriting another thread's graph outputs")

# No number is used twice, for threads may take turns at one tree.
_numbers = itertools.count(1)
_GENERATION = "generation of CUDA graphs"  # a key in each thread's values
_FIRST_CAPTURE = "GPU of the first capture"  # another
_marks: "weakref.WeakKeyDictionary[threading.Thread, int]" = weakref.WeakKeyDictionary()
_captures = Lock()
_trees_loaded: list[bool] = []  # until then, compiled calls need not be counted


def _mark_step() -> None:
    _marks[owner() or threading.main_thread()] = -next(_numbers)


def _step() -> int:
    """A thread that marks no steps follows the nearest thread that it works for and that does."""
    for job in current_job().line() if _marks else ():
        if (thread := job.thread) is not None and thread in _marks:
            return _marks[thread]
    return 0


def _generation() -> int:
    return local.values.get(_GENERATION, 0)  # type: ignore[no-any-return]


@PATCH.step("torch._inductor.cudagraph_trees")
def trees(target: Target) -> None:
    target.provide(mark_step=_mark_step, step=_step, marks=_marks, generation=_generation)
    step = substitute("MarkStepBox.mark_step_counter", by="_fxtl_step()")
    generation = substitute("GenerationTracker.generation", by="_fxtl_generation()")
    target.edit("mark_step_begin", prologue("_fxtl_mark_step()"))
    target.edit("CUDAGraphTreeManager.get_curr_generation", step, generation)
    target.edit("CUDAGraphTreeManager.user_invoked_mark_step", step)
    forget = surround("MarkStepBox.mark_step_counter = 0", by="BODY\n_fxtl_marks.clear()")
    target.edit("reset_cudagraph_trees", forget)
    if not target.has("graph_capture_lock"):
        for name in ("__init__", "run_eager", "record_function"):
            target.edit(
                f"CUDAGraphTreeManager.{name}", locked("_fxtl_captures"), captures=_captures
            )
    target.change(lambda: _trees_loaded.append(True), _trees_loaded.clear)
    target.count(_captures)


def _on_gpu_of(inputs: list[Any]) -> AbstractContextManager[object]:
    """Torch captures on the current GPU. If the kernels run on another, the graph is empty."""
    gpus = [value.device for value in inputs if isinstance(value, torch.Tensor) and value.is_cuda]
    return torch.cuda.device(gpus[0]) if gpus else nullcontext()


@PATCH.step("torch._inductor.compile_fx")
def without_trees(target: Target) -> None:
    edits = within("_fxtl_on_gpu_of(inputs)"), locked("_fxtl_captures")
    target.edit("cudagraphify_impl", *edits, captures=_captures, on_gpu_of=_on_gpu_of)


@PATCH.step("torch._dynamo.mutation_guard", "torch._dynamo.eval_frame")
def compiled_calls(target: Target) -> None:
    if not target.source.mentions("generation += 1"):
        raise NotNeeded("compiled calls are counted elsewhere")
    count = f"if _fxtl_trees_loaded: _fxtl_local.values[{_GENERATION!r}] = next(_fxtl_numbers)"
    edit = surround("(...).generation += 1", by=f"BODY\n{count}")
    target.edit_naming(
        "generation", edit, trees_loaded=_trees_loaded, local=local, numbers=_numbers
    )


@PATCH.step("torch.cuda.graphs")
def capture_stream(target: Target) -> None:
    edit = prologue("stream = stream or _fxtl_stream_here(self.default_capture_stream)")
    target.edit("graph.__init__", require("stream"), edit, stream_here=_stream_here)


def _stream_here(default: Any) -> Any:
    """A process captures on the GPU of its first capture, and so does a thread. None means that
    torch's own default will do."""
    device = local.values.setdefault(_FIRST_CAPTURE, torch.cuda.current_device())
    return None if default is None or default.device_index == device else _stream_of(device)


@cache
def _stream_of(device: int) -> Any:
    return torch.cuda.Stream(device)
