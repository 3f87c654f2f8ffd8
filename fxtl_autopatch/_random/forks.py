"""Keeps a forked child from inheriting a lock of another thread's draw or seed.

A DataLoader's worker seeds itself at once, and would wait for ever. `devices.py` holds the CPU's
lock across a fork. That keeps draws out only once they are routed, so a fork turns routing on.
"""

import functools
import sys

import torch

from .._state.locks import free_in_child
from .._state.threads import at_fork
from . import access, kernels
from .devices import CPU, ON_CPU, Stream
from .lookup import find, holder

# torch.manual_seed takes a lock in each of these, while it queues the seed for the device.
_DEVICES = ("torch.cuda", "torch.xpu", "torch.mtia")


def _before() -> None:
    if not kernels.is_routing and access.routes_reads():
        ON_CPU.real.clone_state()  # this waits for a draw that began before the kernels were there


def _in_child() -> None:
    if not kernels.is_routing:
        return
    stream = find(holder(), CPU)
    with_copy = stream.generator is not None
    if stream.lock.acquire(blocking=False):
        stream.lock.release()
    elif free_in_child(stream.lock) and with_copy:  # a helper was in mid-draw, so its state is lost
        holder().streams[CPU] = stream = Stream(CPU, torch.Generator.seed)
    stream.stays_out = False
    ON_CPU.hold(stream)
    for module in map(sys.modules.get, _DEVICES):
        if hasattr(lock := getattr(module, "_initialization_lock", None), "_at_fork_reinit"):
            lock._at_fork_reinit()  # type: ignore[union-attr]


@functools.cache
def register() -> None:
    at_fork(before=_before, after_in_child=_in_child)
