"""With one thread a GPU, compiled functions end up running eagerly. Guards include the device, so N
GPUs use up a recompile limit N times as fast.

Now each GPU has its own recompile limits. Each compile notes where in the frame it found a GPU,
such as `L['self'].weight`. It is another GPU's compile if one of those places now holds a different
GPU. Nothing is looked at until torch's own test says that a limit is reached.
"""

import copy
import dataclasses
import re
import sys
from collections.abc import Callable
from typing import Any

import torch

from fxtl_autopatch._compiler.cache_entries import real_entries, region
from fxtl_autopatch._rewrite.edits import prologue, substitute, wrap_body
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state.threads import local

PATCH = Patch(
    "several GPUs using up one recompile limit", needs=("duplicate_compiles",), counts=True
)

Places = dict[str, int]  # an expression as guards write it, and the GPU that it led to
# Keys in the frame's state, which a reset forgets along with the cache.
_COMPILES, _AT_LIMIT = "_fxtl_gpus_of_compiles", "_fxtl_gpus_at_limit"
_CURRENT_GPU = re.compile(r"\.current_device(_index)?\(\)$")


def _gpu_of(value: object) -> int | None:
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        with torch._C.DisableTorchFunction():
            value = value.device  # type: ignore[attr-defined]
    elif kind not in (str, torch.device):
        return None
    found = re.fullmatch(r"cuda:(\d+)", str(value))
    return int(found[1]) if found else None


def _places() -> Places:
    compile_id, places = local.values.get(__name__, (None, {}))
    return places if compile_id == torch._guards.CompileContext.current_compile_id() else {}


def _note_value(source: Any, value: object) -> None:
    if source is not None and (gpu := _gpu_of(value)) is not None:
        _places()[source.name() if callable(source.name) else source.name] = gpu


def _note_current_gpu(output: Any) -> None:
    for guard in output.guards if torch.cuda.is_initialized() else ():
        if _CURRENT_GPU.search(guard.name):
            _places()[guard.name] = torch.cuda.current_device()


def _is_elsewhere(places: Places, frame: Any) -> bool:
    helpers = sys.modules["torch._dynamo.guards"]._get_closure_vars()
    scope = {**helpers, "L": frame.f_locals, "G": frame.f_globals}
    for place, gpu in places.items():
        try:
            value = eval(place, scope)
        except Exception:  # this call's arguments are of another shape
            continue
        if (value if _CURRENT_GPU.search(place) else _gpu_of(value)) not in (gpu, None):
            return True
    return False


def _for_each_gpu(stock: Callable[..., Any], frame: Any, frame_state: Any) -> Callable[..., Any]:
    def exceeds_recompile_limit(size: Any, compile_id: Any) -> Any:
        verdict = stock(size, compile_id)
        if frame is None or frame_state is None:
            return verdict
        compiles = frame_state.setdefault(_COMPILES, {})
        others = {
            n for n, places in compiles.items() if verdict[0] and _is_elsewhere(places, frame)
        }
        if others:
            own_id = compile_id.frame_compile_id - len(others)
            own_id = dataclasses.replace(compile_id, frame_compile_id=own_id)
            verdict = stock(_without(size, others, frame), own_id)
            PATCH.prevented += not verdict[0]
        own = [places for n, places in compiles.items() if places and n not in others]
        # A refused compile counts against the accumulated limit too, so it must have a GPU.
        places = compiles[compile_id.frame_compile_id] = own[-1] if own and verdict[0] else {}
        local.values[__name__] = compile_id, places
        return verdict

    return exceeds_recompile_limit


def _without(size: Any, compiles: set[int], frame: Any) -> Any:
    """The cache's size, less the entries of these compiles."""
    dynamo: Any = sys.modules["torch._dynamo.convert_frame"]

    def chosen(entries: list[Any]) -> list[Any]:
        return [entry for entry in entries if entry.compile_id.frame_compile_id in compiles]

    theirs = chosen(real_entries(frame.f_code))
    if hasattr(dynamo, "_get_cache_entries_for_region"):
        in_region = chosen(dynamo._get_cache_entries_for_region(frame.f_code, region()))
        less = dynamo.compute_cache_size(frame, in_region, len(theirs))
    else:
        first = None
        for entry in theirs:  # these are copies, to be linked as this torch expects
            entry.next, first = first, entry
        less = dynamo.compute_cache_size(frame, first)
    return type(size)(*(count - vars(less)[name] for name, count in vars(size).items()))


def _stop_one_gpu(result: Any, frame_state: Any) -> Any:
    """At a limit, torch marks the code as never to be compiled again, which would stop all GPUs."""
    if result.frame_exec_strategy.cur_action.name != "RUN_ONLY" or not result.apply_to_code:
        return result
    places: Places = [{}, *frame_state.get(_COMPILES, {}).values()][-1]
    if places and torch.cuda.device_count() > 1:
        result.apply_to_code = False
        frame_state.setdefault(_AT_LIMIT, []).append((region(), places, copy.copy(result)))
    return result


def _stopped(frame: Any, frame_state: Any) -> Any:
    """Torch's answer for a GPU at its limit, given again without waiting for the compile lock."""
    for stopped_region, places, result in frame_state.get(_AT_LIMIT, ()):
        if stopped_region == region() and not _is_elsewhere(places, frame):
            return copy.copy(result)
    return None


_UNLESS_STOPPED = """
if self.hooks.guard_export_fn is None and (_fxtl_answer := _fxtl_stopped(frame, frame_state)):
    return _fxtl_answer
BODY
"""


@PATCH.step("torch._dynamo.convert_frame")
def limits(target: Target) -> None:
    target.only_with("exceeds_recompile_limit", since=(2, 7))
    test = substitute("exceeds_recompile_limit", by="_fxtl_for_each_gpu(HERE, frame, frame_state)")
    target.edit("_compile", test, for_each_gpu=_for_each_gpu)
    stopping = wrap_body(_UNLESS_STOPPED, returning="_fxtl_stop_one_gpu(HERE, frame_state)")
    target.edit(
        "CatchErrorsWrapper.__call__", stopping, stopped=_stopped, stop_one_gpu=_stop_one_gpu
    )


_NEEDS = (2, 7), "exceeds_recompile_limit"


@PATCH.step("torch._dynamo.variables.builder")
def values(target: Target) -> None:
    target.only_from(*_NEEDS)
    noting = prologue("_fxtl_note_value(self.source, value)")
    target.edit("VariableBuilder.__call__", noting, note_value=_note_value)


@PATCH.step("torch._dynamo.output_graph")
def graphs(target: Target) -> None:
    target.only_from(*_NEEDS)
    noting = wrap_body("try: BODY\nfinally: _fxtl_note_current_gpu(self)")
    target.edit("OutputGraph.call_user_compiler", noting, note_current_gpu=_note_current_gpu)
