"""Warns when one of the races that are not fixed has really happened.

A checkpoint's recompute must leave the CPU generator where its forward pass did. And a model loader
must not set the default dtype while another thread's loader has it changed.
"""

import threading
import time
from typing import Any

import torch

from ..._rewrite.edits import prologue, require, surround
from ..._rewrite.target import Target
from ..._state import race_log
from ..._state.threads import owner
from ..._torch import generators
from ..._torch.callers import calling_module, users_line
from ..._torch.generators import cpu_state, moved

_LOADERS = ("transformers.", "diffusers.")
_NOISE = 20_000  # nanoseconds of CPU time; a thread cannot wake and draw in less

_changing_dtype: set[threading.Thread | None] = set()


def _others_cpu_time() -> int:
    own = time.thread_time_ns()
    return time.process_time_ns() - own


def _name(thread: threading.Thread | None) -> str:
    return thread.name if thread else "a thread of C++'s"


class _Replay:
    """One checkpointed block."""

    def __init__(self, start: Any) -> None:
        self._start = self.reached = start  # `reached` is the state after the forward pass
        self._others, self._where = _others_cpu_time(), users_line()

    def check(self) -> None:
        # A recompute that drew nothing has no mask to get wrong, and rewinds nobody.
        if not all(moved(cpu_state, state) for state in (self._start, self.reached)):
            return
        if _others_cpu_time() - self._others > _NOISE:
            others = [thread.name for thread in threading.enumerate() if thread is not owner()]
            race_log.record(
                "checkpointing while another thread draws",
                [_name(owner()), *(others[:8] or ["one that has ended"])],
                self._where,
                "The recompute did not draw the numbers that the forward pass drew, so a dropout "
                "mask and the gradient can be wrong, and the other thread's numbers can repeat.",
                "Set FXTL_ENABLE=thread_seeds.",
            )


def _watch(start: Any) -> _Replay | None:
    return None if generators.per_thread else _Replay(start)


def checkpoints(target: Target) -> None:
    target.provide(watch=_watch, state=cpu_state)

    def on(holder: str, action: str, when: str = "True") -> str:
        test = f"getattr({holder}, '_fxtl_replay', None) and {when}"
        return f"BODY\nif {test}: {holder}._fxtl_replay.{action}"

    begin = "if preserve_rng_state: ctx._fxtl_replay = _fxtl_watch(ctx.fwd_cpu_state)\n"
    forward = surround("outputs = run_function()", by=begin + on("ctx", "reached = _fxtl_state()"))
    target.edit("CheckpointFunction.forward", require("preserve_rng_state"), forward)
    recompute = surround("outputs = ctx.run_function()", by=on("ctx", "check()"))
    target.edit("CheckpointFunction.backward", recompute)

    # Without reentrancy a recompute stops at the last tensor that is saved, so compare there. With
    # a context of the user's it may skip operators.
    begin = "BODY\nif preserve_rng_state and context_fn is noop_context_fn:\n"
    begin += "    new_frame._fxtl_replay = _fxtl_watch(fwd_cpu_state)"
    target.edit_naming("_CheckpointFrame", surround("new_frame = _CheckpointFrame()", by=begin))
    saving = surround("frame.weak_holders.append()", by=on("frame", "reached = _fxtl_state()"))
    target.edit("_checkpoint_hook.__init__", saving)
    last = "target_frame.recomp_counter[gid] == len(target_frame.weak_holders)"
    saving = surround(
        "target_frame.recomp_counter[gid] += 1", by=on("target_frame", "check()", last)
    )
    target.edit("_recomputation_hook.__init__", saving)


def _setting_dtype(dtype: Any) -> None:
    if not calling_module("torch").startswith(_LOADERS):
        return
    thread = owner()
    if thread in _changing_dtype:  # this is its restore
        return _changing_dtype.discard(thread)
    others = [other for other in list(_changing_dtype) if other and other.is_alive()]
    if dtype != torch.get_default_dtype():
        _changing_dtype.add(thread)
    if others:
        race_log.record(
            "overlapping model loads",
            [_name(thread), *map(_name, others)],
            users_line("torch", *_LOADERS),
            "Both set the default dtype, so a model can come out in the other's dtype or with "
            "untied weights, and the default can stay changed.",
            "Set FXTL_ENABLE=model_loading.",
        )


def loads(target: Target) -> None:
    edit = prologue("if not torch.compiler.is_dynamo_compiling(): _fxtl_setting_dtype(d)")
    target.edit("set_default_dtype", require("d"), edit, setting_dtype=_setting_dtype)
