"""Exceptions, interrupts and forks in mid-trace."""

import gc
import itertools
import os
import signal
import sys
import weakref
from functools import partial

import torch
import torch.nn.attention
from patches.more_work import backward_compile, make_fx_trace

from fxtl_autopatch._races import work
from fxtl_autopatch._races.harness import TIMEOUT, Gate, Skip, Worker, expect, scenario, start
from fxtl_autopatch._races.work import Net, expect_healthy
from fxtl_autopatch._state import shared_changes

HOLDERS = [
    work.symbolic_trace,
    make_fx_trace,
    work.aot_trace,
    backward_compile,
    work.export,
]


def held_for_a_while():
    holders = [holder for found, _ in shared_changes._held.values() for holder in found]
    return [holder for holder in holders if type(holder) is not str]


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
    expect(not held_for_a_while(), "a change is still held")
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
            expect(not held_for_a_while(), "the vanished thread's changes are still held")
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
        expect(not held_for_a_while(), f"an interrupt at call {limit} left a hold")
    Worker(partial(torch.fx.symbolic_trace, net)).result()


def interrupted_at(place, function):
    """Raise KeyboardInterrupt at the start of that call. Returns whether there was one."""
    calls = itertools.count()

    def interrupt(frame, event, argument):
        if event == "call" and next(calls) == place:
            sys.setprofile(None)
            raise KeyboardInterrupt

    try:
        sys.setprofile(interrupt)
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


def _everyday_blocks():
    layer, x = torch.nn.Linear(4, 4), torch.ones(2, 4)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        torch.func.functional_call(layer, {"bias": torch.zeros(4)}, x)
    with torch.backends.cudnn.flags(), torch.autocast("cpu"):
        layer(x)


@scenario("(fault)")
def interrupt_at_any_call_in_a_block_stops_no_other_thread():
    gate = Gate()
    start(gate.stop, gate)
    places = itertools.takewhile(lambda n: interrupted_at(n, _everyday_blocks), range(2000))
    expect(len([Worker(_everyday_blocks).result() for _ in places]) > 50, "too few interrupts")


@scenario("(fault)")
def finalizer_at_any_call_may_open_a_block():
    def finalizing(frame, event, argument):
        if event == "call":
            with torch.backends.cudnn.flags(enabled=False):
                calls.append(Worker(lambda: torch.backends.cudnn.enabled))

    calls = []
    try:
        sys.setprofile(finalizing)
        _everyday_blocks()
    finally:
        sys.setprofile(None)
    expect(len([worker.result() for worker in calls]) > 50, "too few finalizers")
    expect(torch.backends.cudnn.enabled, "cuDNN stayed off")


@scenario("(fault)")
def finished_thread_is_freed():
    compiled = torch.compile(lambda t: t + 2, backend="eager")
    worker = Worker(lambda: compiled(work.X))
    worker.result()
    reference, worker = weakref.ref(worker), None
    gc.collect()
    expect(reference() is None, "a finished thread is kept alive")


@scenario("(fault)")
def missed_look_ups_leave_few_entries():
    """The misses are forced, by hiding the real entry's guards from C++ alone."""
    from fxtl_autopatch._compiler.cache_entries import add_guard, compiles, real_entries

    def function(t):
        return t + 3

    compiled, api = torch.compile(function, backend="eager"), torch._C._dynamo.eval_frame
    compiled(work.X)
    (entry,) = real_entries(function.__code__)
    manager = getattr(entry, "guard_manager", None) or entry.check_fn
    is_ours = lambda _: "cache_entries" in sys._getframe(1).f_code.co_filename or is_check()  # noqa: E731
    is_check = lambda: sys._getframe(2).f_code.co_name == "check"  # noqa: E731
    add_guard(manager, is_ours, "a miss")
    for _ in range(40):
        expect(torch.equal(compiled(work.X), work.X + 3), "a wrong result")
    expect(compiles, "the compile was not recorded")
    if hasattr(api, "_set_lru_cache"):  # real misses come from reordering, which is now off
        expect(api._set_lru_cache(False) in (False, None), "entries are still reordered")
    else:
        expect(len(api._debug_get_cache_entry_list(function.__code__)) < 20, "entries pile up")
