"""Exceptions, interrupts and forks in mid-trace."""

import os
import signal
import sys
from functools import partial

import torch

from fxtl_autopatch._races import work
from fxtl_autopatch._races.harness import TIMEOUT, Gate, Skip, Worker, expect, scenario, start
from fxtl_autopatch._races.work import Net, expect_healthy
from fxtl_autopatch._state import holds

HOLDERS = [
    work.symbolic_trace,
    work.make_fx_trace,
    work.aot_trace,
    work.backward_compile,
    work.export,
]


class Raising(Gate):
    def __init__(self, error):
        super().__init__()
        self.error = error

    def stop(self):
        self.reached = True
        raise self.error


def raising_leaves_nothing(holder, kind):
    gate = Raising(kind("in mid-trace"))
    try:
        holder(gate)()
    except BaseException:
        expect(gate.reached, "it failed before the gate")
    else:
        expect(False, "the exception was swallowed")
    expect(not holds._held, "a change is still held")
    expect_healthy()
    work.first_call()


def child_carries_on(holder):
    if not hasattr(os, "fork"):
        raise Skip("no fork")
    gate = Gate()
    tracing = start(holder(gate), gate)
    if not (child := os.fork()):
        signal.alarm(TIMEOUT)
        try:
            torch.fx.symbolic_trace(Net())
            work.first_call()
            expect(not holds._held, "the vanished thread's changes are still held")
            os._exit(0)
        finally:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
    gate.opened.set()
    tracing.result()
    expect(os.waitpid(child, 0)[1] == 0, "the child failed or hung")


for holder in HOLDERS:
    for kind in (ValueError, KeyboardInterrupt):
        name = f"{kind.__name__}_in_{holder.__name__}"
        scenario("(fault)", name=name)(partial(raising_leaves_nothing, holder, kind))
    scenario("(fault)", name=f"fork_during_{holder.__name__}")(partial(child_carries_on, holder))


@scenario("(fault)")
def interrupt_at_any_call_while_patches_go_in():
    """Raises at each of the calls that this package makes before the traced code."""
    net, calls = Net(), []

    def trace_until(limit):
        def profile(frame, event, arg):
            if frame.f_code.co_name == "forward":
                sys.setprofile(None)
            elif event == "call" and frame.f_globals["__name__"].startswith("fxtl_autopatch._"):
                calls.append(None)
                if len(calls) == limit:
                    raise KeyboardInterrupt

        calls.clear()
        sys.setprofile(profile)
        try:
            torch.fx.symbolic_trace(net)
        except (KeyboardInterrupt, AssertionError):  # torch asserts if it has no patcher yet
            pass
        sys.setprofile(None)

    trace_until(-1)
    total, before = len(calls), work.process_state()
    for limit in range(1, total + 1):
        trace_until(limit)
        expect(work.process_state() == before, f"an interrupt at call {limit} left a change")
        expect(not holds._held, f"an interrupt at call {limit} left a hold")
    Worker(partial(torch.fx.symbolic_trace, net)).result()
