"""The races of duplicate_compiles, its checks for harm and its known limits."""

import gc
import inspect
import sys
import threading
from typing import Any

import torch
import torch.nn.attention
from torch.utils.checkpoint import checkpoint

from fxtl_autopatch._patches.switches.dynamo_switches.race import pausing_between_graphs
from fxtl_autopatch._races import work
from fxtl_autopatch._races.harness import Counting, Gate, Skip, Worker, crossed, expect, same, start
from fxtl_autopatch._races.work import X
from patches.scenarios import Scenarios

scenarios = Scenarios("duplicate_compiles")


@scenarios.harmless()
def waiting_thread_keeps_its_own_backend_and_mode() -> None:
    def function(t: Any) -> Any:
        return t.sin()

    gate, x = Gate(), X.clone().requires_grad_()
    first, second = Counting(gate), Counting()
    compiled = torch.compile(function, backend=first)
    workers = [
        start(lambda: compiled(x), gate),
        start(lambda: torch.compile(function, backend=second)(x)),
        start(torch.no_grad()(lambda: compiled(x))),
    ]
    gate.opened.set()
    modes = [worker.result().requires_grad for worker in workers]
    expect(modes == [True, True, False], "a thread ran a graph for another grad mode")
    expect((len(first.runs), len(second.runs)) == (2, 1), "a thread ran another backend's graph")


@scenarios.race("compiles for one shape")
def cold_start_leaves_no_entry_that_runs_python():
    gate = Gate()
    counting = Counting(gate)

    def function(t):
        return t.sin()

    compiled = torch.compile(function, backend=counting, dynamic=False)
    workers = [start(lambda: compiled(X)) for _ in range(40)]
    gate.opened.set()
    expect(all(same(worker.result(), X.sin()) for worker in workers), "a result is wrong")
    expect(len(counting.graphs) == 1, f"{len(counting.graphs)} compiles for one shape")
    called = []
    threading.setprofile(lambda frame, *_: called.append(frame.f_code.co_filename))
    Worker(lambda: compiled(X)).result()
    expect("cache_entries" not in str(called), "a warm call ran a guard of this package's")
    torch.compiler.reset()
    compiled(X)
    expect(len(counting.graphs) == 2, "a graph outlived a reset")


@scenarios.harmless()
def invalidated_graph_is_not_reused():
    """A new class often gets the address of one that was just freed, and guards go by address."""
    counting = Counting()
    compiled = torch.compile(lambda t, kind: t * kind.gain(), backend=counting)
    for gain in range(2, 7):
        kind = type("Kind", (), {"gain": staticmethod(eval(f"lambda: {gain}"))})
        expect(same(compiled(X, kind), X * gain), "a stale graph ran")
        del kind
        gc.collect()


@scenarios.as_on_stock()
def guard_hooks_see_each_compile_once():
    compiles, failures = [], []
    hooks = {"guard_export_fn": compiles.append, "guard_fail_fn": failures.append}
    function = torch._dynamo.optimize("eager", dynamic=False, **hooks)(lambda t: t + 1)
    for size in (2, 3, 3, 2):
        function(torch.ones(size))
    return len(compiles), len(failures)


@scenarios.as_on_stock()
def explain_counts_each_graph_once():
    def broken(t):
        t = t + 1
        torch._dynamo.graph_break()
        return t * 2

    def function(t):
        return broken(t), broken(t.double()), broken(t.double())

    return torch._dynamo.explain(function)(X).graph_count


@scenarios.when_patched()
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


@scenarios.limit("not reused", only_if=torch.__version__ < "2.15")
def isolated_call_during_compiled_call() -> None:
    if "isolate_recompiles" not in inspect.signature(torch.compile).parameters:
        raise Skip("this torch has no isolate_recompiles")
    counting = Counting()

    def isolated(gate: Gate) -> Any:
        options = {"backend": counting, "isolate_recompiles": True}
        compiled = pausing_between_graphs(gate, torch.cos, **options)
        compiled(X)
        return lambda: compiled(X)

    crossed(isolated, work.running)
    expect((len(counting.graphs), len(counting.runs)) == (2, 4), "a graph was not reused")


@scenarios.limit("different metadata|different number")
def recompute_meets_a_newer_graph():
    if torch.__version__ < "2.6":
        raise Skip("this torch cannot compile the block for any length")

    def sliced(x, w):
        h = (x @ w).sin()
        return (h.reshape(-1)[: x.shape[0]] * h.sum(1)).cos()

    def repeated(x, w):
        return (x.repeat(2, 1) @ w).sin() * torch.arange(x.shape[0] * 2)[:, None]

    def inputs(length):
        return torch.ones(length, 4, requires_grad=True), torch.ones(4, 4, requires_grad=True)

    # Which of them saves other tensors once it is dynamic depends on the version.
    for block, backend in ((sliced, "aot_eager"), (repeated, "aot_eager_decomp_partition")):
        compiled = torch.compile(block, backend=backend)
        loss = checkpoint(compiled, *inputs(8), use_reentrant=False).sum()
        Worker(lambda compiled=compiled: compiled(*inputs(16))).result()
        loss.backward()
