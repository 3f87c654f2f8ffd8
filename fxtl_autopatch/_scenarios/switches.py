"""Races with scoped switches: config patches, stances, dispatch modes."""

import sys
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch._dynamo import config
from torch.utils import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from . import work
from .harness import Counting, Gate, Worker, crossed, during, expect, need, same, scenario
from .work import X, expect_healthy, inside, warm


@scenario("config_patch")
def config_patch_stays_in_its_thread() -> None:
    gate = Gate()
    patched = inside(lambda: config.patch(suppress_errors=True))(gate)
    expect(not during(gate, patched, lambda: config.suppress_errors)[1], "the option leaked")


@scenario("config_patch")
def overlapping_config_patches() -> None:
    patch = config.patch(suppress_errors=True)  # one object, as when it decorates a function
    crossed(inside(lambda: patch), inside(lambda: patch))
    expect(not config.suppress_errors, "the option stuck")


@scenario("config_patch")
def overlapping_dynamic_calls() -> None:
    crossed(partial(work.running, dynamic=True), partial(work.running, dynamic=True))
    expect(config.assume_static_by_default, "dynamic=True stuck")


@scenario("config_inheritance")
def assignment_reaches_new_threads() -> None:
    config.cache_size_limit = 64
    torch._inductor.config.triton.unique_kernel_names = "assigned"
    limit = Worker(lambda: Worker(lambda: config.cache_size_limit).result()).result()
    expect(limit == 64, f"a new thread's recompile limit is {limit}, not the 64 assigned")
    nested = Worker(lambda: torch._inductor.config.triton.unique_kernel_names).result()
    expect(nested == "assigned", "a nested option was not handed on")


@scenario("config_inheritance")
def scoped_values_are_not_handed_on() -> None:
    config.cache_size_limit = 64
    with config.patch(cache_size_limit=3, verbose=True):
        config.verbose = "undone with the patch"
        expect(Worker(lambda: config.cache_size_limit).result() == 64, "a patch was handed on")
    expect(not Worker(lambda: config.verbose).result(), "an undone assignment was handed on")


def _stance(*args: Any, **kwargs: Any) -> Any:
    return need(torch.compiler, "set_stance")(*args, **kwargs)


def _runs_eagerly() -> bool:
    counting = Counting()
    torch.compile(lambda t: t + 1, backend=counting)(X)
    return not counting.runs


@scenario("stance")
def warm_call_during_force_eager() -> None:
    gate, set_stance = Gate(), need(torch.compiler, "set_stance")

    def hold() -> bool:
        with set_stance("force_eager"):
            gate.stop()
            return _runs_eagerly()

    expect(during(gate, hold, warm())[0], "the stance did not hold in its own thread")


def _is_entering(frame: Any) -> bool:
    return frame.f_code.co_name in ("__enter__", "enter") and frame.f_back.f_code.co_name == "make"


@scenario("stance")
def warm_call_just_before_a_stance_is_entered() -> None:
    gate, set_stance = Gate(), need(torch.compiler, "set_stance")

    def make() -> None:
        sys.setprofile(lambda frame, *_: gate.stop() if _is_entering(frame) else None)
        with set_stance("force_eager"):
            sys.setprofile(None)

    during(gate, make, warm())


@scenario("stance")
def overlapping_stances() -> None:
    def stacked() -> ExitStack:
        stack = ExitStack()
        stack.enter_context(_stance("force_eager"))
        return stack

    crossed(inside(stacked), lambda gate: _stance("force_eager")(gate.stop))
    expect(not _runs_eagerly(), "the stance stuck")


@scenario("stance")
def plain_set_stance_is_process_wide() -> None:
    Worker(lambda: _stance("force_eager")).result()
    expect(_runs_eagerly(), "a plain call applied only to its own thread")


@scenario("stance")
def guard_skipping_stays_in_its_thread() -> None:
    gain, gate = [2], Gate()
    compiled = torch.compile(lambda t: t * gain[0], backend="eager")
    compiled(X)
    gain[0] = 5
    skipping = inside(lambda: _stance(skip_guard_eval_unsafe=True))(gate)
    expect(same(during(gate, skipping, lambda: compiled(X))[1], X * 5), "the result is stale")


def two_graphs(t: Any) -> Any:
    t = t.sin()
    torch._dynamo.graph_break()
    return t.cos()


@scenario("error_on_graph_break")
def graph_break_during_error_on_graph_break() -> None:
    gate, switch = Gate(), need(torch._dynamo, "error_on_graph_break")
    compiled = torch.compile(two_graphs, backend="eager")
    during(gate, inside(lambda: switch(True))(gate), lambda: compiled(X))


@scenario("cudagraph_override")
def first_call_during_cudagraph_override() -> None:
    need(torch._dynamo.utils, "_get_cudagraph_override")
    gate, counting = Gate(), Counting()
    overriding = inside(lambda: torch._dynamo.override_cudagraphs(fwd=False))(gate)
    during(gate, overriding, lambda: torch.compile(lambda t: t + 1, backend=counting)(X))
    expect(not counting.graphs[0].meta.get("cudagraph_annotation"), "the override was built in")


def _recomputes_in_full() -> bool:
    ends: list[None] = []

    def block(t: Any) -> Any:
        t = t.sin()
        ends.append(None)
        return t

    checkpoint.checkpoint(block, X.clone().requires_grad_(), use_reentrant=False).sum().backward()
    return len(ends) == 2


@scenario("checkpoint_switches")
def early_stop_switch_stays_in_its_thread() -> None:
    gate = Gate()

    def hold() -> bool:
        with checkpoint.set_checkpoint_early_stop(False):
            gate.stop()
            return _recomputes_in_full()

    own, other = during(gate, hold, _recomputes_in_full)
    expect(own, "the switch did not hold in its own thread")
    expect(not other, "another thread's switch changed a recomputation")


@scenario("checkpoint_switches")
def overlapping_checkpoint_debugging() -> None:
    debugging = inside(lambda: checkpoint.set_checkpoint_debug_enabled(True))
    crossed(debugging, debugging)
    expect(checkpoint._checkpoint_debug_enabled is None, "debugging stayed on")


@scenario("dispatch_modes")
def overlapping_dispatch_modes() -> None:
    # On the oldest versions any compile leaves this set, even in a single thread.
    torch.utils._python_dispatch._is_in_torch_dispatch_mode = False
    counter = inside(lambda: FlopCounterMode(display=False))
    crossed(counter, counter)
    stuck = torch.utils._python_dispatch.is_in_torch_dispatch_mode()
    expect(not stuck, "torch believes for good that a dispatch mode is active")
    expect_healthy()


@scenario("dispatch_modes")
def first_call_during_dispatch_mode() -> None:
    gate = Gate()
    eager = during(gate, inside(lambda: FlopCounterMode(display=False))(gate), _runs_eagerly)[1]
    expect(not eager, "a first call silently ran eagerly")
