"""What tells a CUDA graph tree that a new step has begun, and what a capture needs to itself.

The step marks and the count of compiled calls are process-wide, so one thread's step lets another's
graphs overwrite outputs that are still in use, even on another GPU. Now each thread has its own.
Captures queue, and each device has its own stream for them.
"""

import itertools
import threading
import weakref
from functools import cache
from typing import Any

import torch

from ..._errors import NotNeeded
from ..._rewrite.edits import prologue, require, substitute, surround, within
from ..._rewrite.target import Target
from ..._state.slots import Slot
from ..._state.threads import owner
from ..._torch.compile_locks import Queue

# No number is used twice, for threads may take turns at one tree.
_numbers = itertools.count(1)
_generation = Slot(0)
_marks: "weakref.WeakKeyDictionary[threading.Thread, int]" = weakref.WeakKeyDictionary()
_captures = Queue()


def _mark_step() -> None:
    _marks[owner() or threading.main_thread()] = -next(_numbers)


def _step() -> int:
    """A worker that marks no steps follows the main thread's."""
    main = threading.main_thread()
    return _marks.get(owner() or main) or _marks.get(main, 0)


def _new_generation() -> None:
    _generation.set(next(_numbers))


def trees(target: Target) -> None:
    target.provide(mark_step=_mark_step, step=_step, marks=_marks, generation=_generation)
    step = substitute("MarkStepBox.mark_step_counter", by="_fxtl_step()")
    generation = substitute("GenerationTracker.generation", by="_fxtl_generation.get()")
    target.edit("mark_step_begin", prologue("_fxtl_mark_step()"))
    target.edit("CUDAGraphTreeManager.get_curr_generation", step, generation)
    target.edit("CUDAGraphTreeManager.user_invoked_mark_step", step)
    forget = surround("MarkStepBox.mark_step_counter = 0", by="BODY\n_fxtl_marks.clear()")
    target.edit("reset_cudagraph_trees", forget)
    if not target.has("graph_capture_lock"):
        for method in ("__init__", "run_eager", "record_function"):
            target.edit(
                f"CUDAGraphTreeManager.{method}", within("_fxtl_turn()"), turn=_captures.turn
            )
    target.count(_captures)


def without_trees(target: Target) -> None:
    target.edit("cudagraphify_impl", within("_fxtl_turn()"), turn=_captures.turn)


def compiled_calls(target: Target) -> None:
    if not target.source.mentions("generation += 1"):
        raise NotNeeded("compiled calls are counted elsewhere")
    edit = surround("(...).generation += 1", by="BODY\n_fxtl_new_generation()")
    target.edit_naming("generation", edit, new_generation=_new_generation)


def capture_stream(target: Target) -> None:
    edit = prologue("stream = stream or _fxtl_stream_here(self.default_capture_stream)")
    target.edit("graph.__init__", require("stream"), edit, stream_here=_stream_here)


def _stream_here(default: Any) -> Any:
    """None if torch's own default will do."""
    device = torch.cuda.current_device()
    return None if default is None or default.device_index == device else _stream_of(device)


@cache
def _stream_of(device: int) -> Any:
    return torch.cuda.Stream(device)
