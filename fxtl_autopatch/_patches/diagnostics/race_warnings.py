"""Warns when one of the races that are not fixed has really happened.

A model loader must not set the default dtype while another thread's loader has it changed.
"""

import threading
from typing import Any

import torch

from ..._rewrite.edits import prologue, require
from ..._rewrite.target import Target
from ..._state import race_log
from ..._state.threads import owner
from ..._torch.callers import calling_module, users_line

_LOADERS = ("transformers.", "diffusers.")

_changing_dtype: set[threading.Thread | None] = set()


def _name(thread: threading.Thread | None) -> str:
    return thread.name if thread else "a thread of C++'s"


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
