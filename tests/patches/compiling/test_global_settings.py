"""The races of global_settings, its checks for harm and its known limits."""

import warnings
from functools import partial

import torch
from torch.utils.checkpoint import checkpoint

from fxtl_autopatch._patches.compiling.global_settings.race import setting_survives
from fxtl_autopatch._races import work
from fxtl_autopatch._races.harness import Counting, Gate, Work, Worker, during, expect
from fxtl_autopatch._races.work import X
from patches.scenarios import Scenarios

scenarios = Scenarios("global_settings")


_SETTINGS: dict[str, tuple[Work, Work]] = {
    "default_dtype": (
        lambda: torch.set_default_dtype(torch.float64),
        lambda: torch.get_default_dtype() == torch.float64,
    ),
    "determinism": (
        lambda: torch.use_deterministic_algorithms(True),
        torch.are_deterministic_algorithms_enabled,
    ),
    "warnings_filter": (
        lambda: warnings.simplefilter("error", BytesWarning),
        lambda: ("error", None, BytesWarning, None, 0) in warnings.filters,
    ),
}


for _name, _setting in _SETTINGS.items():
    scenarios.race("was undone|state changed while", name=f"{_name}_set_during_compile")(
        partial(setting_survives, work.aot_trace, *_setting)
    )


@scenarios.race("old default dtype|default_dtype state changed")
def graph_follows_a_setting_changed_in_mid_compile() -> None:
    gate = Gate()
    compiled = torch.compile(lambda t: (t + 1, torch.get_default_dtype()), backend=Counting(gate))
    during(gate, lambda: compiled(X), lambda: torch.set_default_dtype(torch.float64))
    expect(compiled(X)[1] == torch.float64, "the graph has the old default dtype in it")


@scenarios.race("was undone")
def both_threads_set_determinism():
    def backend(graph, inputs):
        gate.stop()
        torch.use_deterministic_algorithms(True)
        return graph.forward

    gate, compiled = Gate(), torch.compile(lambda t: t + 1, backend=backend)
    during(gate, lambda: compiled(X), partial(torch.set_deterministic_debug_mode, "warn"))
    expect(torch.get_deterministic_debug_mode() == 1, "the other thread's setting was undone")


@scenarios.as_on_stock()
def backend_cannot_leak_a_setting():
    def backend(graph, inputs):
        torch.use_deterministic_algorithms(True)
        return graph.forward

    torch.compile(lambda t: t + 1, backend=backend)(X)
    return [torch.are_deterministic_algorithms_enabled()]


@scenarios.as_on_stock()
def helper_compiles_code_that_sets_the_precision_inside_a_block():
    def function(t):
        torch.set_float32_matmul_precision("high")
        return t + 1

    def in_a_block():
        with torch.backends.mkldnn.flags(enabled=False):
            return Worker(lambda: torch.compile(function, backend="eager")(X)).result()

    return Worker(in_a_block).result().tolist(), torch.get_float32_matmul_precision()


@scenarios.race("it is on")
def anomaly_detection_during_a_compile():
    gate = Gate()
    expect(not during(gate, work.aot_trace(gate), torch.is_anomaly_enabled)[1], "it is on")


@scenarios.as_on_stock()
def backward_graph_and_its_stack_traces():
    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            return gradient * 2

    def function(x):
        y = layer(x).sin()
        y = checkpoint(torch.cos, y, use_reentrant=False) + Twice.apply(x)
        y = y.clone()
        y[0].mul_(3)
        return torch.nn.functional.layer_norm(y, (4,)).softmax(-1) * x

    def listing(graph, inputs):
        graphs.append([(str(n.target), n.meta.get("stack_trace")) for n in graph.graph.nodes])
        return work.boxed(graph, inputs)

    torch.manual_seed(0)
    graphs, layer, x = [], torch.nn.Linear(4, 4), X.clone().requires_grad_()
    backend = torch._dynamo.backends.common.aot_autograd(fw_compiler=listing)
    torch.compile(function, backend=backend)(x).sum().backward()
    return graphs, x.grad.tolist()


@scenarios.as_on_stock()
def users_own_anomaly_detection_around_a_compile():
    x = torch.zeros(2, requires_grad=True)
    with torch.autograd.detect_anomaly():
        y = torch.compile(lambda t: t.sqrt() * 0, backend="aot_eager")(x)
        modes = torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()
        try:
            y.sum().backward()
        except RuntimeError as error:
            return modes, str(error)
