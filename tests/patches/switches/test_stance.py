"""The races of stance, its checks for harm and its known limits."""

from contextlib import ExitStack

import torch

from fxtl_autopatch._patches.switches.stance.race import runs_eagerly
from fxtl_autopatch._races.harness import Gate, Worker, crossed, during, expect, need, same
from fxtl_autopatch._races.work import X, inside, warm
from patches.scenarios import Scenarios
from patches.shared.blocks import add_scenarios_of_a_block, stance

scenarios = Scenarios("stance")


@scenarios.race("stuck")
def overlapping_stances() -> None:
    def stacked() -> ExitStack:
        stack = ExitStack()
        stack.enter_context(stance("force_eager"))
        return stack

    crossed(inside(stacked), lambda gate: stance("force_eager")(gate.stop))
    expect(not runs_eagerly(), "the stance stuck")


@scenarios.harmless()
def plain_set_stance_is_process_wide() -> None:
    Worker(lambda: stance("force_eager")).result()
    expect(runs_eagerly(), "a plain call applied only to its own thread")


@scenarios.race("stale")
def guard_skipping_stays_in_its_thread() -> None:
    gain, gate = [2], Gate()
    compiled = torch.compile(lambda t: t * gain[0], backend="eager")
    compiled(X)
    gain[0] = 5
    skipping = inside(lambda: stance(skip_guard_eval_unsafe=True))(gate)
    expect(same(during(gate, skipping, lambda: compiled(X))[1], X * 5), "the result is stale")


add_scenarios_of_a_block(scenarios)


@scenarios.as_on_stock()
def stances():
    set_stance, seen = need(torch.compiler, "set_stance"), []

    def look():
        seen.append(torch._dynamo.eval_frame._stance.stance)

    kept = set_stance("force_eager")
    look()
    set_stance("fail_on_recompile")
    with kept:
        set_stance("eager_on_recompile")
        look()
    look()
    set_stance("force_eager")(look)()
    look()
    return seen


@scenarios.as_on_stock()
def warm_call_is_no_recompile_under_a_first_stance():
    set_stance = need(torch.compiler, "set_stance")
    inner = torch.compiler.disable(lambda t: t.cos())
    compiled = torch.compile(lambda t: inner(t.sin()) + 1, backend="eager")
    compiled(torch.ones(2))
    with set_stance("fail_on_recompile"):
        return compiled(torch.ones(2)).tolist()


@scenarios.limit("ran eagerly")
def warm_call_just_before_a_stance_is_entered():
    gate, set_stance = Gate(), need(torch.compiler, "set_stance")

    def make():
        stance = set_stance("force_eager")
        gate.stop()
        with stance:
            pass

    during(gate, make, warm())
