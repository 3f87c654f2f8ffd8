"""A second thread's `torch.profiler` kills the process. C++ can run one profile at a time, to be
stopped by the thread that started it.

Any other use kills the process or leaves an empty trace. Now such a use raises an error that names
the other thread.
"""

import threading
import weakref
from typing import Any

import torch

from fxtl_autopatch._rewrite.edits import prologue, wrap_body
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state.jobs import has_stopped, name_of

PATCH = Patch("a second profiler killing the process (adds an error)", needs=())

_running: "weakref.WeakKeyDictionary[Any, weakref.ref[threading.Thread]]"
_running = weakref.WeakKeyDictionary()


def _other_thread(profile: Any) -> str:
    """The name of the thread that runs this profile, if that is a living one other than this."""
    thread = _running[profile]() if profile in _running else None
    if thread is None or thread is threading.current_thread() or has_stopped(thread):
        return ""
    return name_of(thread)


def _starting(profile: Any) -> None:
    _running[profile] = weakref.ref(threading.current_thread())
    for thread in filter(None, map(_other_thread, list(_running))):
        del _running[profile]
        raise RuntimeError(
            f"fxtl_autopatch: thread {thread} is profiling already, and PyTorch can run "
            "only one torch.profiler.profile at a time."
        )


def _stopping(profile: Any) -> None:
    # A profile of all threads is enabled in each of them, and any may stop it.
    if (thread := _other_thread(profile)) and not torch.autograd._profiler_enabled():
        raise RuntimeError(
            f"fxtl_autopatch: thread {thread} started this profile, and PyTorch cannot "
            "stop it from another thread."
        )


@PATCH.step("torch.profiler.profiler")
def apply(target: Target) -> None:
    target.provide(starting=_starting, stopping=_stopping, running=_running)
    target.edit("_KinetoProfile.prepare_trace", prologue("_fxtl_starting(self)"))
    stop = "_fxtl_stopping(self)\ntry:\n    BODY\nfinally:\n    _fxtl_running.pop(self, None)"
    target.edit("_KinetoProfile.stop_trace", wrap_body(stop))
