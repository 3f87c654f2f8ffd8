"""The race that `fxtl-autopatch check` runs for dynamo_switches."""

from typing import Any

import torch

from fxtl_autopatch._races.harness import Gate, Work, crossed, expect, need, same, scenario
from fxtl_autopatch._races.work import X, running


def pausing_between_graphs(gate: Gate, after: Any, **options: Any) -> Any:
    def stop() -> None:
        """On torch 2.6, a recursive `disable` would reset the switch that skips guards."""
        set_eval_frame = torch._C._dynamo.eval_frame.set_eval_frame
        callback = set_eval_frame(None)
        gate.stop()
        set_eval_frame(callback)

    pause = torch.compiler.disable(stop, recursive=False)

    def function(t: Any) -> Any:
        t = t.sin()
        pause()
        return after(t)

    return torch.compile(function, **options)


@scenario("dynamo_switches", "stale")
def guard_skipping_during_a_call() -> None:
    set_stance, gain = need(torch.compiler, "set_stance"), [2]

    def scaling(gate: Gate) -> Work:
        compiled = pausing_between_graphs(gate, lambda t: t * gain[0], backend="eager")
        compiled(X)
        gain[0] = 5
        return lambda: compiled(X)

    def skipping(gate: Gate) -> Work:
        call = running(gate)

        def run() -> None:
            with set_stance(skip_guard_eval_unsafe=True):
                call()

        return run

    expect(same(crossed(scaling, skipping)[0], X.sin() * 5), "the result is stale")
