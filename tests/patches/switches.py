"""Further races with scoped switches: config patches, stances, dispatch modes."""

import sys
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch._dynamo import config
from torch.utils import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from fxtl_autopatch._races import work
from fxtl_autopatch._races.harness import (
    Gate,
    Worker,
    crossed,
    during,
    expect,
    need,
    same,
    scenario,
)
from fxtl_autopatch._races.switches import (
    runs_eagerly,
)
from fxtl_autopatch._races.work import X, inside, warm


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
def scoped_values_are_not_handed_on() -> None:
    config.cache_size_limit = 64
    with config.patch(cache_size_limit=3, verbose=True):
        config.verbose = "undone with the patch"
        expect(Worker(lambda: config.cache_size_limit).result() == 64, "a patch was handed on")
    expect(not Worker(lambda: config.verbose).result(), "an undone assignment was handed on")


def _stance(*args: Any, **kwargs: Any) -> Any:
    return need(torch.compiler, "set_stance")(*args, **kwargs)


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
    expect(not runs_eagerly(), "the stance stuck")


@scenario("stance")
def plain_set_stance_is_process_wide() -> None:
    Worker(lambda: _stance("force_eager")).result()
    expect(runs_eagerly(), "a plain call applied only to its own thread")


@scenario("stance")
def guard_skipping_stays_in_its_thread() -> None:
    gain, gate = [2], Gate()
    compiled = torch.compile(lambda t: t * gain[0], backend="eager")
    compiled(X)
    gain[0] = 5
    skipping = inside(lambda: _stance(skip_guard_eval_unsafe=True))(gate)
    expect(same(during(gate, skipping, lambda: compiled(X))[1], X * 5), "the result is stale")


@scenario("checkpoint_switches")
def overlapping_checkpoint_debugging() -> None:
    debugging = inside(lambda: checkpoint.set_checkpoint_debug_enabled(True))
    crossed(debugging, debugging)
    expect(checkpoint._checkpoint_debug_enabled is None, "debugging stayed on")


@scenario("dispatch_modes")
def first_call_during_dispatch_mode() -> None:
    gate = Gate()
    eager = during(gate, inside(lambda: FlopCounterMode(display=False))(gate), runs_eagerly)[1]
    expect(not eager, "a first call silently ran eagerly")
