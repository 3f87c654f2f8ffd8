"""Further races between compiles, and with the process-wide things that a compile saves and restores."""

import random
import warnings
from functools import partial
from typing import Any

import torch
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.utils.checkpoint import checkpoint

from fxtl_autopatch._races import work
from fxtl_autopatch._races.compiling import draws_do_not_repeat, setting_survives
from fxtl_autopatch._races.harness import (
    Counting,
    Gate,
    Work,
    during,
    expect,
    same,
    scenario,
    start,
)
from fxtl_autopatch._races.work import X, expect_healthy


@scenario("metrics_context")
def first_backward_during_compile() -> None:
    x, gate = X.clone().requires_grad_(), Gate()
    loss = torch.compile(lambda t: t.cos().sum(), backend="aot_eager")(x)
    during(gate, work.backend(gate), loss.backward, may_wait=True)
    expect(torch.allclose(x.grad, -X.sin()), "the gradient is wrong")
    expect_healthy()


@scenario("lazy_backward")
def warm_backward_during_compile() -> None:
    compiled, gate = torch.compile(lambda t: t.cos().sum(), backend="aot_eager"), Gate()

    def step() -> None:
        compiled(X.clone().requires_grad_()).backward()

    step()
    during(gate, work.backend(gate), step)


@scenario("duplicate_compiles")
def waiting_thread_keeps_its_own_backend_and_mode() -> None:
    def function(t: Any) -> Any:
        return t.sin()

    gate, x = Gate(), X.clone().requires_grad_()
    first, second = Counting(gate), Counting()
    compiled = torch.compile(function, backend=first)
    workers = [
        start(lambda: compiled(x), gate),
        start(lambda: torch.compile(function, backend=second)(x)),
        start(torch.no_grad()(lambda: compiled(x))),
    ]
    gate.opened.set()
    modes = [worker.result().requires_grad for worker in workers]
    expect(modes == [True, True, False], "a thread ran a graph for another grad mode")
    expect((len(first.runs), len(second.runs)) == (2, 1), "a thread ran another backend's graph")


@scenario("code_generation")
def subgraph_is_marked_during_its_first_run() -> None:
    gate, module = Gate(), _LazyGraphModule({}, torch.fx.symbolic_trace(lambda t: t + 1).graph)
    generate = module.real_recompile
    module.real_recompile = lambda: (generate(), gate.stop())
    expect(same(during(gate, lambda: module(X), module.recompile)[0], X + 1), "a wrong result")


for _kind, _draw in (("torch", lambda: torch.rand(4).tolist()), ("python", random.random)):
    for _holder in (work.backend, work.aot_trace):
        scenario("random_state", f"{_kind}_draws_during_{_holder.__name__}")(
            partial(draws_do_not_repeat, _draw, _holder)
        )


@scenario("random_state")
def seed_survives_compile() -> None:
    def seed() -> None:
        torch.manual_seed(7)
        random.seed(7)

    seed()
    gate, wanted = Gate(), (torch.rand(1).item(), random.random())
    during(gate, work.backend(gate), seed)
    expect((torch.rand(1).item(), random.random()) == wanted, "the seed was lost")


@scenario("random_state")
def compile_ends_inside_checkpoint() -> None:
    gate = Gate()
    compiling = start(work.backend(gate), gate)

    def layer(t: Any) -> Any:
        gate.opened.set()
        compiling.result()
        return torch.nn.functional.dropout(t, 0.5)

    torch.rand(4)
    x = torch.ones(1000, requires_grad=True)
    y = checkpoint(layer, x, use_reentrant=False)
    y.sum().backward()
    expect(torch.equal(x.grad, y), "backward used another dropout mask than forward")


@scenario("random_state")
def cuda_generator_can_be_set_during_compile() -> None:
    gate = Gate()

    def stop_if_replaced(x: Any) -> Any:
        if torch.cuda.set_rng_state is not real:
            gate.stop()
        return x.sin()

    def real(state: object) -> object:  # no GPU is needed to see whether the call arrives
        return state

    torch.cuda.set_rng_state = real
    inner = torch.compiler.allow_in_graph(stop_if_replaced)
    compiled = torch.compile(lambda t: inner(t), backend="aot_eager")
    got = during(gate, lambda: compiled(X), lambda: torch.cuda.set_rng_state("state"))[1]
    expect(got == "state", "torch.cuda.set_rng_state did nothing")


_SETTINGS: dict[str, tuple[Work, Work]] = {
    "matmul_precision": (
        lambda: torch.set_float32_matmul_precision("high"),
        lambda: torch.backends.cuda.matmul.allow_tf32,
    ),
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
    scenario("global_settings", f"{_name}_set_during_compile")(
        partial(setting_survives, work.aot_trace, *_setting)
    )


@scenario("global_settings")
def graph_follows_a_setting_changed_in_mid_compile() -> None:
    gate = Gate()
    compiled = torch.compile(lambda t: (t + 1, torch.get_default_dtype()), backend=Counting(gate))
    during(gate, lambda: compiled(X), lambda: torch.set_default_dtype(torch.float64))
    expect(compiled(X)[1] == torch.float64, "the graph has the old default dtype in it")
