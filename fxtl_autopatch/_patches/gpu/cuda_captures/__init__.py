"""While one thread captures a CUDA graph, another's upload, `synchronize()` or capture makes both
fail.

Torch captures in CUDA's "global" mode, which forbids every thread to allocate or to wait for a
stream. Now a capture beside other threads restricts only its own, unless the program names a mode,
and the calls that would still spoil it wait until it ends. Those are:

- synchronizing the whole GPU, which CUDA forbids in every mode while any of its streams captures;
- `empty_cache`, which visits every GPU, and in which torch may assert that nothing is captured;
- a second capture, since torch promises only one at a time;
- before torch 2.12, a draw on that GPU, whose generator has one "capturing" flag for all threads.
"""

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from fxtl_autopatch._patches.gpu.cuda_graphs._turns import WARM_UPS, in_trees
from fxtl_autopatch._rewrite.edits import prologue, substitute, surround, within, wrap_body
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state.company import others_may_compute
from fxtl_autopatch._state.shared_changes import assignment
from fxtl_autopatch._state.threads import known_threads

from ._backward import clear_of_captures
from ._claims import EVERY_GPU, Capture, Claim, captures

PATCH = Patch("another thread's work spoiling a CUDA graph's capture", needs=("autograd_threads",))


class _Default(str):
    """Takes the place of torch's default mode, to tell it from a "global" that a program names."""

    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def _others_may_use_cuda() -> bool:
    """A DataLoader's thread that pins memory computes nothing, but it allocates through CUDA."""
    loop = getattr(sys.modules.get("torch.utils.data._utils.pin_memory"), "_pin_memory_loop", False)
    return others_may_compute() or any(vars(t).get("_target") is loop for t in known_threads())


@contextmanager
def _beginning(graph: Any, mode: str, shares_generator: bool) -> Iterator[str]:
    """Surrounds `capture_begin`, and gives the mode to use. The claim outlasts it.

    A program that names another mode than "global" may count on capturing in two threads at once.
    """
    gpu = torch.cuda.current_device()
    uses = gpu if shares_generator else torch.cuda.current_stream()
    capture = Capture(gpu, uses, alone=mode == "global", by_hand=not in_trees.get())
    try:
        capture.__enter__()
        yield "thread_local" if type(mode) is _Default and _others_may_use_cuda() else mode
        graph._fxtl_gpu = gpu
        graph._fxtl_end_claim = weakref.finalize(graph, capture.__exit__)
    except BaseException:
        capture.__exit__()
        raise


_BEGINNING = "_fxtl_beginning(self, capture_error_mode, {}) as capture_error_mode"
_ENDING = """
try:
    BODY
finally:
    vars(self).pop("_fxtl_end_claim", int)()
"""


@contextmanager
def _emptying(*, patient: bool = True) -> Iterator[bool]:
    """Torch's allocator counts Inductor's warm-up as a capture too."""
    if any(c.needs_this_thread() or torch.cuda.is_current_stream_capturing() for c in captures()):
        yield True
    elif not patient and WARM_UPS.is_held_elsewhere():
        yield False
    else:
        with WARM_UPS.mutex(), WARM_UPS.held(), Claim(EVERY_GPU, patient=patient) as is_free:
            yield is_free


def _make_room(mode: str, empty_cache: Callable[[], None]) -> None:
    """A capture that may overlap others does without this while one of them is under way."""
    with _emptying(patient=mode == "global") as is_free:
        if is_free:
            empty_cache()


@PATCH.step("torch.cuda.graphs")
def graphs(target: Target) -> None:
    target.only_with_cuda()
    for name in ("CUDAGraph.capture_begin", "graph.__init__", "make_graphed_callables"):
        function = target.function(name)
        marked = [_Default(v) if v == "global" else v for v in function.__defaults__ or ()]
        target.change(*assignment(function, "__defaults__", tuple(marked)))
        target.declare(f"torch.cuda.graphs.{name}", "knows its default mode from a named one")
    shares_generator = target.version < (2, 12)
    beginning = within(_BEGINNING.format(shares_generator))
    target.edit("CUDAGraph.capture_begin", beginning, beginning=_beginning)
    ends = ["capture_end_pre"] * bool(target.source.mentions("def capture_end_pre"))
    for name in (*ends, "capture_end", "reset"):
        target.edit(f"CUDAGraph.{name}", wrap_body(_ENDING))
    caches = "torch.cuda.empty_cache()", "torch._C._host_emptyCache()"
    making_room = substitute(*caches, by="_fxtl_make_room(self.capture_error_mode, lambda: HERE)")
    target.edit("graph.__enter__", making_room, make_room=_make_room)
    if shares_generator:
        _hold_draws_back(target)


def _hold_draws_back(target: Target) -> None:
    """Draws can be held back once they are routed. That begins as a graph is made, so that a draw
    that is already past the routing has ended before the capture begins."""
    from fxtl_autopatch._random import access  # which no other build of torch need load

    routing = prologue("_fxtl_route_if_others_may_draw()")
    target.provide(route_if_others_may_draw=access.route_if_others_may_draw)
    for name in ("CUDAGraph.__new__", "CUDAGraph.capture_begin"):
        target.edit(name, routing)
    target.change(*assignment(access, "around_gpu_draws", Claim))
    if target.version < (2, 11):  # where even a graph that draws nothing moves the generator
        edit = within(f"_fxtl_Claim(vars(self).get('_fxtl_gpu', {EVERY_GPU}))")
        target.edit("CUDAGraph.replay", edit, Claim=Claim)


@PATCH.step("torch.autograd.graph")
def backward(target: Target) -> None:
    target.only_with_cuda()
    edit = within("_fxtl_clear_of_captures(t_outputs)")
    target.edit("_engine_run_backward", edit, clear_of_captures=clear_of_captures)


@PATCH.step("torch.cuda")
def synchronizing(target: Target) -> None:
    target.only_with_cuda()
    claim = "with _fxtl_Claim(torch._C._cuda_getDevice()): BODY"
    target.edit(
        "synchronize", surround("return torch._C._cuda_synchronize()", by=claim), Claim=Claim
    )


@PATCH.step("torch.accelerator", since=(2, 6))
def synchronizing_any_accelerator(target: Target) -> None:
    target.only_with_cuda()
    call = "torch._C._accelerator_synchronizeDevice(device_index)"
    target.edit(
        "synchronize", surround(call, by="with _fxtl_Claim(device_index): BODY"), Claim=Claim
    )


@PATCH.step("torch.cuda.memory")
@PATCH.step("torch.accelerator.memory", since=(2, 9))
def emptying(target: Target) -> None:
    target.only_with_cuda()
    calls = "torch._C._cuda_emptyCache()", "torch._C._accelerator_emptyCache()"
    target.edit(
        "empty_cache", surround(*calls, by="with _fxtl_emptying(): BODY"), emptying=_emptying
    )
