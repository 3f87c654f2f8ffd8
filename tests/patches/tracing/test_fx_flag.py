"""The races of fx_flag, its checks for harm and its known limits."""

from functools import partial
from unittest import mock

import torch
import torch.fx._symbolic_trace as st
from torch._dynamo import config
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from fxtl_autopatch._races import work
from fxtl_autopatch._races.bystanders import beside
from fxtl_autopatch._races.harness import FOREIGN_TRACER, SCENARIOS, need, start
from fxtl_autopatch._races.work import X, warm
from patches.scenarios import Scenarios
from patches.shared.tracers import CRASHES, TRACES, error_of, in_a_trace

scenarios = Scenarios("fx_flag")


for _holder in TRACES:
    if (_name := f"warm_during_{_holder.__name__}") not in SCENARIOS:
        scenarios.race(CRASHES, name=_name)(partial(beside, _holder, warm))
    # Dynamo may also compile the other thread's tracer, and meet its logging.
    scenarios.race(
        f"{CRASHES}|logging.Logger method", name=f"first_call_during_{_holder.__name__}"
    )(partial(beside, _holder, lambda: work.first_call, may_wait=True))


@scenarios.race(FOREIGN_TRACER)
def trace_waits_for_a_compiling_thread() -> None:
    torch.fx.symbolic_trace(lambda x: (start(work.first_call).result(), x + 1)[1])


@scenarios.as_on_stock()
def nested_trace_errors():
    compiled = torch.compile(lambda t: t.exp(), backend="aot_eager")

    def gradient(x):
        return torch.autograd.grad(checkpoint(compiled, x, use_reentrant=False).sum(), x)

    errors = [
        error_of(lambda: torch.fx.symbolic_trace(lambda x: compiled(x))),
        error_of(lambda: make_fx(gradient)(X.clone().requires_grad_())),
    ]
    assert all("symbolically trace a dynamo-optimized" in text for _, text in errors)
    with config.patch(error_on_nested_fx_trace=False):
        return errors, torch.fx.symbolic_trace(lambda x: compiled(x)).code


@scenarios.as_on_stock()
def private_flags():
    def flip():
        with mock.patch.object(st, "_is_fx_tracing_flag", False):
            inside = st.is_fx_tracing()
        return inside, st._is_fx_tracing_flag

    need(st, "_is_fx_tracing_flag")
    with mock.patch.object(torch.compiler, "_is_compiling_flag", True):
        compiling = torch.compiler.is_compiling()
    return (
        in_a_trace(flip),
        compiling,
        torch.compiler.is_compiling(),
        "_is_fx_tracing_flag" in dir(st),
    )
