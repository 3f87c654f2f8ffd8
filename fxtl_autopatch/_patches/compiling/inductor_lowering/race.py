"""The race that `fxtl-autopatch check` runs for inductor_lowering."""

import torch

from fxtl_autopatch._races.harness import Enough, Gate, Work, crossed, expect, scenario
from fxtl_autopatch._races.work import X


@scenario("inductor_lowering", "inside Inductor at once")
def compile_fx_calls_take_turns() -> None:
    from torch._inductor.compile_fx import compile_fx

    inside: list[Gate] = []

    def lowering(gate: Gate) -> Work:
        def first_pass(graph: object) -> None:
            inside.append(gate)
            gate.stop()
            expect(inside == [gate], "two threads were inside Inductor at once")
            inside.remove(gate)
            raise Enough

        def lower() -> None:
            try:
                compile_fx(graph, [X], config_patches={"pre_grad_custom_pass": first_pass})
            except Enough:
                pass

        graph = torch.fx.symbolic_trace(lambda x: (x @ x.T,))
        return lower

    crossed(lowering, lowering)
