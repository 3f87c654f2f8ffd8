"""Races with scoped switches: config patches, stances, dispatch modes."""

from typing import Any

import torch
from torch._dynamo import config
from torch.nn import attention
from torch.nn.utils import parametrizations, parametrize
from torch.utils import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from .harness import Counting, Gate, Worker, crossed, during, expect, need, scenario
from .work import X, expect_healthy, inside, warm


@scenario("config_patch", "leaked")
def config_patch_stays_in_its_thread() -> None:
    gate = Gate()
    patched = inside(lambda: config.patch(suppress_errors=True))(gate)
    expect(not during(gate, patched, lambda: config.suppress_errors)[1], "the option leaked")


@scenario("config_inheritance", "not the 64")
def assignment_reaches_new_threads() -> None:
    config.cache_size_limit = 64
    torch._inductor.config.triton.unique_kernel_names = "assigned"
    limit = Worker(lambda: Worker(lambda: config.cache_size_limit).result()).result()
    expect(limit == 64, f"a new thread's recompile limit is {limit}, not the 64 assigned")
    nested = Worker(lambda: torch._inductor.config.triton.unique_kernel_names).result()
    expect(nested == "assigned", "a nested option was not handed on")


def runs_eagerly() -> bool:
    counting = Counting()
    torch.compile(lambda t: t + 1, backend=counting)(X)
    return not counting.runs


@scenario("stance", "ran eagerly")
def warm_call_during_force_eager() -> None:
    gate, set_stance = Gate(), need(torch.compiler, "set_stance")

    def hold() -> bool:
        with set_stance("force_eager"):
            gate.stop()
            return runs_eagerly()

    expect(during(gate, hold, warm())[0], "the stance did not hold in its own thread")


def two_graphs(t: Any) -> Any:
    t = t.sin()
    torch._dynamo.graph_break()
    return t.cos()


@scenario("error_on_graph_break", "Unsupported: Call to `torch._dynamo.graph_break")
def graph_break_during_error_on_graph_break() -> None:
    gate, switch = Gate(), need(torch._dynamo, "error_on_graph_break")
    compiled = torch.compile(two_graphs, backend="eager")
    during(gate, inside(lambda: switch(True))(gate), lambda: compiled(X))


@scenario("cudagraph_override", "built in")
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


@scenario("checkpoint_switches", "changed a recomputation")
def early_stop_switch_stays_in_its_thread() -> None:
    gate = Gate()

    def hold() -> bool:
        with checkpoint.set_checkpoint_early_stop(False):
            gate.stop()
            return _recomputes_in_full()

    own, other = during(gate, hold, _recomputes_in_full)
    expect(own, "the switch did not hold in its own thread")
    expect(not other, "another thread's switch changed a recomputation")


@scenario("dispatch_modes", "for good")
def overlapping_dispatch_modes() -> None:
    # On the oldest versions any compile leaves this set, even in a single thread.
    torch.utils._python_dispatch._is_in_torch_dispatch_mode = False
    counter = inside(lambda: FlopCounterMode(display=False))
    crossed(counter, counter)
    stuck = torch.utils._python_dispatch.is_in_torch_dispatch_mode()
    expect(not stuck, "torch believes for good that a dispatch mode is active")
    expect_healthy()


@scenario("sdpa_kernel", "stayed off")
def overlapping_sdpa_kernels() -> None:
    math_only = inside(lambda: attention.sdpa_kernel(attention.SDPBackend.MATH))
    crossed(math_only, math_only)
    expect(torch.backends.cuda.flash_sdp_enabled(), "flash attention stayed off")


@scenario("operator_options", "stayed lifted")
def overlapping_eager_operators() -> None:
    before = config.cache_size_limit
    calling = inside(torch._dynamo.utils.disable_cache_limit)  # as flex_attention and cond do
    crossed(calling, calling)
    expect(config.cache_size_limit == before, "the recompile limit stayed lifted")


@scenario("parametrize_cache", "old weights")
def training_during_parametrize_cached() -> None:
    layer, gate = parametrizations.weight_norm(torch.nn.Linear(4, 4, bias=False)), Gate()

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def train() -> bool:
        before = layer(X)
        layer.parametrizations.weight.original0.mul_(2)
        return bool(torch.allclose(layer(X), 2 * before))

    expect(during(gate, inside(parametrize.cached)(gate), train)[1], "a layer kept its old weights")


@scenario("ddp_marker", "inside DDP")
def compile_during_ddp_forward() -> None:
    kind, gate = torch.nn.parallel.DistributedDataParallel, Gate()
    forward = inside(kind.__new__(kind)._inside_ddp_forward)(gate)  # it needs no process group
    seen = during(gate, forward, kind._get_active_ddp_module)[1]
    expect(seen is None, "a bystander was taken to be inside DDP")
