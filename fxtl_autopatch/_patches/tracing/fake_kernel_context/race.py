"""The race that `fxtl-autopatch check` runs for fake_kernel_context."""

from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from fxtl_autopatch._races.harness import Gate, Work, crossed, expect, scenario
from fxtl_autopatch._races.work import X


@scenario("fake_kernel_context", "another thread's context")
def overlapping_fake_kernels() -> None:
    def tracing(gate: Gate) -> Work:
        def positive(x: torch.Tensor) -> torch.Tensor:
            return x[x > 0]

        def fake(x: Any) -> Any:
            context = torch.library.get_ctx()
            gate.stop()
            expect(torch.library.get_ctx() is context, "a kernel got another thread's context")
            return x.new_empty(context.new_dynamic_size())

        op = torch.library.custom_op(f"fxtl::positive_{id(gate)}", mutates_args=())(positive)
        op.register_fake(fake)
        return lambda: make_fx(lambda x: op(x), tracing_mode="symbolic")(X)

    crossed(tracing, tracing)
