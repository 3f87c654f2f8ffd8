"""The races of inductor_lowering, its checks for harm and its known limits."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch._inductor.compile_fx import compile_fx

from fxtl_autopatch._races.harness import (
    TIMEOUT,
    Enough,
    Worker,
    expect,
)
from fxtl_autopatch._races.work import X
from patches.scenarios import Scenarios

scenarios = Scenarios("inductor_lowering")


def _stop_lowering(graph):
    raise Enough


def _lower(first_pass=_stop_lowering):
    graph = torch.fx.symbolic_trace(lambda x: (x @ x.T,))
    try:
        compile_fx(graph, [X], config_patches={"pre_grad_custom_pass": first_pass})
    except Enough:
        return True


@scenarios.harmless()
def backend_waits_for_a_helper_that_runs_inductor():
    def backend(graph, inputs):
        helper = Worker(_lower)
        expect(helper.result() and not helper.waited, "the helper had to wait")
        return graph.forward

    torch.compile(lambda t: t + 1, backend=backend)(X)


@scenarios.harmless()
def pass_waits_for_a_helper_that_runs_inductor():
    def first_pass(graph):
        with ThreadPoolExecutor(1) as pool:
            expect(pool.submit(_lower).result(TIMEOUT), "the helper did not finish")
        raise Enough

    expect(_lower(first_pass), "the lowering did not finish")
