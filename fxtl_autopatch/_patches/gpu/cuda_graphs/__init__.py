"""Under `mode="reduce-overhead"`, one thread's call or step overwrites another's outputs, and a
warm-up frees memory that another's CUDA graph holds.

Threads share a function's graphs, whose outputs are always at the same addresses. The step marks
and the count of compiled calls are process-wide too, so one thread's step lets another's graphs
overwrite outputs that are still in use, even on another GPU. Now each thread has its own graphs and
counts its own steps, and warm-ups take turns. A capture runs on the GPU of its thread's first
capture, and each GPU has its own stream for that.
"""

import itertools
import threading
import weakref
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch

from fxtl_autopatch._errors import NotNeeded
from fxtl_autopatch._rewrite.edits import (
    locked,
    prologue,
    require,
    substitute,
    surround,
    within,
    wrap_body,
)
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.recompile import Edit
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state.jobs import has_stopped
from fxtl_autopatch._state.threads import current_job, local, owner

from . import _turns

PATCH = Patch("a step overwriting another thread's graph outputs")

# No number is used twice, for threads may take turns at one tree.
_numbers = itertools.count(1)
_GENERATION = "generation of CUDA graphs"  # a key in each thread's values
# For each thread, the number of its latest step, and that of the job in which it marked it, if any.
_marks = weakref.WeakKeyDictionary[threading.Thread, tuple[int, int | None]]()
_first_captures = weakref.WeakKeyDictionary[threading.Thread, int]()  # the GPU of each one's first
_trees_loaded: list[bool] = []  # until then, compiled calls need not be counted


def _mark_step() -> None:
    _marks[owner() or threading.main_thread()] = next(_numbers), current_job().number


def _marked_step() -> int:
    """The latest step of this job, or else of the nearest job that it works for. A pool's worker
    stays in an earlier task's step until it has a submitter that has marked a newer one."""
    newest = 0
    for job in current_job().lineage() if _marks else ():
        if (thread := job.thread) is not None and (mark := _marks.get(thread)):
            step, marked_in = mark
            newest = max(newest, step)
            if marked_in == job.number:
                break
    if (thread := owner()) is not None and newest > _marks.get(thread, (0,))[0]:
        _marks[thread] = newest, None
    return -newest  # torch counts marked steps downward, to tell them from compiled calls


def _generation() -> int:
    return local.values.get(_GENERATION, 0)  # type: ignore[no-any-return]


class _PerCaller:
    """A thread-local whose value autograd's threads share with the thread that called backward.
    They serve every caller on their GPU, so even torch's own thread-local is shared there."""

    def __init__(self) -> None:
        self._by_thread: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    def table(self) -> dict[object, Any]:
        if (caller := owner() or current_job()) not in self._by_thread:
            # A program may keep the Threads that have ended, and must not keep their graphs so.
            for reference in self._by_thread.keyrefs():
                if isinstance(other := reference(), threading.Thread) and has_stopped(other):
                    self._by_thread.pop(other, None)
        return self._by_thread.setdefault(caller, {})  # type: ignore[no-any-return]

    @property
    def compiled_fn(self) -> Any:
        return self.table().get(None)

    @compiled_fn.setter
    def compiled_fn(self, function: Any) -> None:
        self.table()[None] = function


@PATCH.step("torch._inductor.cudagraph_trees")
def trees(target: Target) -> None:
    _own_steps(target)
    _warm_ups(target)
    by_shape = surround("fn_cache: ... = ...", by="fn_cache = _fxtl_PerCaller()")
    own = substitute("fn_cache", by="HERE.table()")
    target.edit("cudagraphify_impl", _new_calls(own), _new_calls(by_shape), PerCaller=_PerCaller)


def _new_calls(edit: Edit) -> Edit:
    """The functions that were compiled before the patch came keep what they have."""
    return edit._replace(reaches_closures=False)


def _own_steps(target: Target) -> None:
    target.provide(
        mark_step=_mark_step, marked_step=_marked_step, marks=_marks, generation=_generation
    )
    step = substitute("MarkStepBox.mark_step_counter", by="_fxtl_marked_step()")
    generation = substitute("GenerationTracker.generation", by="_fxtl_generation()")
    target.edit("mark_step_begin", prologue("_fxtl_mark_step()"))
    target.edit("CUDAGraphTreeManager.get_curr_generation", step, generation)
    target.edit("CUDAGraphTreeManager.user_invoked_mark_step", step)
    forget = surround("MarkStepBox.mark_step_counter = 0", by="BODY\n_fxtl_marks.clear()")
    target.edit("reset_cudagraph_trees", forget)
    target.change(lambda: _trees_loaded.append(True), _trees_loaded.clear)


def _warm_ups(target: Target) -> None:
    target.provide(warm_ups=_turns.WARM_UPS, at_work_on=_turns.at_work_on)
    turn = locked("_fxtl_warm_ups")
    # Torch's own lock must always be taken first, and `__init__` takes it inside.
    first = [turn] * (not target.has("graph_capture_lock"))
    target.edit("CUDAGraphTreeManager.__init__", within("_fxtl_at_work_on(device_index)"), *first)
    at_work = within("_fxtl_at_work_on(self.device_index)")
    for name in ("run_eager", "record_function"):
        target.edit(f"CUDAGraphTreeManager.{name}", at_work, turn)
    if target.has("clear_cublas_manager"):  # newer versions keep no workspaces
        keeping = substitute("clear_cublas_manager()", by="_fxtl_workspaces(self.stream, HERE)")
        for name in ("CUDAWarmupNode.run", "CUDAGraphNode._record"):
            target.edit(name, keeping, workspaces=_turns.workspaces)


def _on_gpu_of(inputs: list[Any]) -> AbstractContextManager[object]:
    """Torch captures on the current GPU. If the kernels run on another, the graph is empty."""
    gpus = [value.device for value in inputs if isinstance(value, torch.Tensor) and value.is_cuda]
    return torch.cuda.device(gpus[0]) if gpus else nullcontext()


@PATCH.step("torch._inductor.compile_fx")
def functions(target: Target) -> None:
    without_trees = within("_fxtl_on_gpu_of(inputs)"), locked("_fxtl_warm_ups")
    target.edit("cudagraphify_impl", *without_trees, warm_ups=_turns.WARM_UPS, on_gpu_of=_on_gpu_of)
    if target.source.mentions("nonlocal compiled_fn"):
        edits = [
            prologue("_fxtl_own = _fxtl_PerCaller()"),
            surround("nonlocal compiled_fn", by="compiled_fn = _fxtl_own.compiled_fn"),
            surround(
                "compiled_fn = cudagraphify_fn()", by="BODY\n_fxtl_own.compiled_fn = compiled_fn"
            ),
        ]
    else:
        edits = [
            require("getattr(..., 'compiled_fn', None)"),
            substitute("threading.local()", by="_fxtl_PerCaller()"),
        ]
    target.edit("cudagraphify", *map(_new_calls, edits), PerCaller=_PerCaller)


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
    if torch._C._has_cuda and target.version < (2, 16):
        noting = wrap_body("BODY", returning="_fxtl_note_graph(HERE)")
        target.edit("CUDAGraph.__new__", noting, note_graph=_turns.note_graph)


def _stream_here(default: Any) -> Any:
    """A process captures on the GPU of its first capture, and so does a thread. One that is still
    on GPU 0 may never have chosen a GPU, so it keeps torch's own default if the thread that it
    works for uses that. None stands for that default."""
    device = torch.cuda.current_device()
    if device == 0 and default is not None and _nearest_capture() == default.device_index:
        device = default.device_index
    device = _first_captures.setdefault(owner() or threading.main_thread(), device)
    return None if default is None or default.device_index == device else _stream_of(device)


def _nearest_capture() -> int:
    """The GPU of this thread's first capture, or else that of the nearest thread it works for."""
    for job in current_job().lineage():
        if (thread := job.thread) is not None and thread in _first_captures:
            return _first_captures[thread]
    return 0


@cache
def _stream_of(device: int) -> Any:
    return torch.cuda.Stream(device)
