"""Compiled calls raise "Detected that you are using FX to symbolically trace" while another thread
traces or compiles.

Every compiled call checks one flag, and every compile sets it. Now only the thread that traces
counts as tracing.
"""

from fxtl_autopatch._rewrite.common_steps import per_thread
from fxtl_autopatch._rewrite.patch import FOR_ISOLATION, Patch

PATCH = Patch(
    "'Detected that you are using FX to symbolically trace'",
    needs=(*FOR_ISOLATION, "fx_patcher"),
    needed_until=(2, 14),
)

PATCH.step("torch.fx._symbolic_trace")(
    per_thread(
        {"_is_fx_tracing_flag": (False, (2, 4))},
        fixed_by="_is_fx_tracing_tls",
        quick_in=("is_fx_tracing", "is_fx_symbolic_tracing"),
    )
)
