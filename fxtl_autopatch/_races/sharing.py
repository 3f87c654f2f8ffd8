"""Races on what threads share without knowing it: a model, a cache, or a switch in C++."""

import types
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import attention
from torch.utils.checkpoint import checkpoint

from .. import RaceWarning
from .._state import race_log
from .harness import Counting, Gate, Skip, Work, crossed, during, expect, need, same, scenario
from .work import Net, X, inside, pausing, running


@scenario("stale_guards", "old value")
def value_changed_during_a_compile() -> None:
    gate, settings = Gate(), types.SimpleNamespace(gain=2)
    compiled = torch.compile(lambda t: t * settings.gain, backend=Counting(gate))
    during(gate, lambda: compiled(X), lambda: setattr(settings, "gain", 5))
    expect(same(compiled(X), X * 5), "compiled code keeps the old value")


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


@contextmanager
def default_dtype(dtype: Any) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


@scenario("default_dtype", "another's dtype")
def overlapping_default_dtypes() -> None:
    def building(dtype: Any, gate: Gate) -> Work:
        def build() -> Any:
            with default_dtype(dtype):
                gate.stop()
                return torch.nn.Linear(2, 2).weight.dtype

        return build

    half, double = torch.float16, torch.float64
    found = crossed(lambda gate: building(half, gate), lambda gate: building(double, gate))
    expect(found == (half, double), "a layer got another's dtype")
    expect(torch.ones(1).dtype == torch.float32, "another's dtype stayed the default")


@scenario("autocast_cache", "cached cast")
def evaluation_beside_training_under_autocast() -> None:
    layer, gate = torch.nn.Linear(4, 4), Gate()

    def evaluate() -> None:
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
            layer(X)
            gate.stop()

    def train() -> Any:
        with torch.autocast("cpu", torch.bfloat16):
            return layer(X).requires_grad

    expect(during(gate, evaluate, train)[1], "no gradient, from another's cached cast")


@scenario("dual_level", "tangent|level")
def overlapping_jvps() -> None:
    def tangent(gate: Gate) -> Work:
        return lambda: torch.func.jvp(pausing(gate), (X,), (X,))[1]

    expect(all(same(t, X.cos()) for t in crossed(tangent, tangent)), "a tangent was lost")


@scenario("export_attributes", "undone")
def assignment_during_an_export() -> None:
    if torch.__version__ < "2.5":
        raise Skip("this torch does not put attributes back")
    net = Net(gate := Gate())
    net.steps = 0
    during(
        gate, lambda: torch.export.export(net, (X,), strict=False), lambda: setattr(net, "steps", 1)
    )
    expect(net.steps == 1, "an assignment to the model was undone")


@scenario("backend_flags", "stayed off")
def overlapping_backend_flags() -> None:
    switched_off = inside(lambda: torch.backends.cudnn.flags(enabled=False))
    crossed(switched_off, switched_off)
    expect(torch.backends.cudnn.enabled, "cuDNN stayed off")


def only(kernel: str) -> Any:
    return inside(lambda: attention.sdpa_kernel(getattr(attention.SDPBackend, kernel)))


def attend(t: Any) -> Any:
    return torch.nn.functional.scaled_dot_product_attention(t, t, t)


@scenario("own_kernels", "gradient|different (metadata|number)")
def recompute_beside_another_kernel_choice() -> None:
    x, gate = torch.linspace(0, 1, 64).reshape(1, 2, 4, 8).requires_grad_(), Gate()
    alone, pending = (checkpoint(attend, x, use_reentrant=False).square().sum() for _ in range(2))
    _, (found,) = during(gate, only("MATH")(gate), lambda: torch.autograd.grad(pending, x))
    expect(same(found, torch.autograd.grad(alone, x)[0]), "the gradient is wrong")


def conflicting_kernel_choices() -> None:
    crossed(only("MATH"), only("FLASH_ATTENTION"))


@scenario("race_warnings", "unreported")
def conflicting_kernel_choices_are_reported() -> None:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        race_log.mode = "warn"
        conflicting_kernel_choices()
    expect(RaceWarning in [w.category for w in caught], "conflicting blocks went unreported")


@scenario("module_trackers", "another's module")
def flops_counted_beside_another_model() -> None:
    from torch.utils.flop_counter import FlopCounterMode

    gate, counter, net = Gate(), FlopCounterMode(display=False), Net()
    during(gate, inside(lambda: counter)(gate), lambda: net(X))
    expect(not counter.mod_tracker._known_modules, "a tracker followed another's module")


@scenario("profiler_threads", "let in|died|INTERNAL ASSERT|[pP]rofiler")
def second_profile_is_refused() -> None:
    def second() -> str:
        try:
            torch.profiler.profile(activities=only_cpu).start()
        except RuntimeError as error:
            return str(error)
        return ""

    gate, only_cpu = Gate(), [torch.profiler.ProfilerActivity.CPU]
    first = inside(lambda: torch.profiler.profile(activities=only_cpu))
    expect("profiling already" in during(gate, first(gate), second)[1], "a second was let in")


@scenario("constant_names", "other keys")
def constants_named_beside_another_trace() -> None:
    def keys(count: int, gate: Gate) -> list[str]:
        constants = [X + number for number in range(count)]

        def function(x: Any) -> Any:
            for constant in constants:
                x = x + constant
                gate.stop()
            return x

        return sorted(make_fx(function)(X).state_dict())

    gate, idle = Gate(), Gate(armed=False)
    found = during(gate, lambda: keys(2, gate), lambda: keys(4, idle))[0]
    expect(found == keys(2, idle), "a graph has other keys than it has alone")


class _Settings(types.ModuleType):
    """TorchScript reads `scale` in the middle of compiling a method."""

    gate = Gate(armed=False)
    scale = property(lambda self: self.gate.stop() or 0.5)


SETTINGS: Any = _Settings("settings")


class Scaled(torch.nn.Module):  # type: ignore[misc]
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * SETTINGS.scale


@scenario("jit_script", "forward|method|already defined|redefine")
def models_scripted_side_by_side() -> None:
    SETTINGS.gate = gate = Gate()

    def script() -> Any:
        return need(torch.jit, "script")(Scaled())(X)

    results = during(gate, script, script, may_wait=True)
    expect(all(same(result, X / 2) for result in results), "a scripted forward is wrong")
