"""Keeps a forked child from inheriting a generator that another thread had locked.

A DataLoader's worker seeds itself at once, and would wait for ever.
"""

import os
import sys

from .._state.threads import current_job, local
from . import routing
from .stream import DEFAULT

_HELD = "streams held for a fork"  # a key in the forking thread's values
# torch.manual_seed takes a lock in each of these, while it queues the seed for the device.
_DEVICES = ("torch.cuda", "torch.xpu", "torch.mtia")


_is_on = False


def turn_on() -> None:
    global _is_on
    _is_on = True


def turn_off() -> None:
    global _is_on
    _is_on = False


def _before() -> None:
    """Wait for the draws under way from the streams that the child can use, and hold off others."""
    if not (_is_on and routing.others_exist()):
        return
    routing.start_routing()
    held = local.values[_HELD] = []
    for stream in (routing.policy.drawing(current_job(), routing.Scope()).stream, routing.stream()):
        stream.lock.acquire()
        held.append(stream)
    stream.wait_to_move_in()
    DEFAULT.clone_state()  # this waits for a draw that began before the kernels were there


def _release() -> None:
    for stream in local.values.pop(_HELD, ()):
        stream.lock.release()


def _in_child() -> None:
    if not (held := local.values.get(_HELD)):
        return
    for stream in held:
        stream.may_reside = True
    current_job().stream = held[0]
    _release()
    for module in map(sys.modules.get, _DEVICES):
        if hasattr(lock := getattr(module, "_initialization_lock", None), "_at_fork_reinit"):
            lock._at_fork_reinit()  # type: ignore[union-attr]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_release, after_in_child=_in_child)
