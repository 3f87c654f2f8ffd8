"""The races of autograd_threads, its checks for harm and its known limits."""

import functools
import threading
import warnings

import pytest
import torch
from helpers import python
from torch._dynamo import config
from torch._dynamo.backends.common import aot_autograd
from torch.utils import checkpoint as checkpointing
from torch.utils.checkpoint import checkpoint

from fxtl_autopatch._races import work
from fxtl_autopatch._races.harness import METRICS, Worker, expect, need, wait
from fxtl_autopatch._races.work import X
from patches.scenarios import Scenarios
from patches.shared.devices import on_devices

scenarios = Scenarios("autograd_threads")


has_meta = torch.fx.traceback.has_preserved_node_meta


def enter_engine(loss):
    engine = torch.autograd.Variable._execution_engine
    engine.run_backward((loss,), (torch.ones_like(loss),), False, False, (), True, True)


@scenarios.race()
@on_devices
def device_thread_sees_its_caller(sim):
    seen = []

    def look(t):
        return sim.in_backward(t, lambda: seen.append(has_meta()))

    ways = [
        lambda x: look(x).sum().backward(),
        lambda x: enter_engine(look(x).sum()),
        lambda x: checkpoint(look, x, use_reentrant=True).sum().backward(),
        lambda x: torch.autograd.grad(look(x).cpu().sum(), x),
    ]
    for way in ways:
        way(sim.leaf())
        with torch.fx.traceback.preserve_node_meta():
            way(sim.leaf())
    expect(seen == [False, True] * len(ways), f"the device's thread saw {seen}")


@scenarios.race("another caller's state")
@on_devices
def callers_on_two_devices_keep_their_own_state(sim):
    both_inside = threading.Barrier(2, timeout=60)

    def call(device):
        seen = []

        def look():
            seen.append(checkpointing._checkpoint_debug_enabled)
            both_inside.wait()
            seen.append(checkpointing._checkpoint_debug_enabled)
            both_inside.wait()

        with checkpointing.set_checkpoint_debug_enabled(bool(device)):
            both_inside.wait()
            sim.in_backward(sim.leaf(device), look).sum().backward()
        return seen

    seen = [worker.result() for worker in [Worker(functools.partial(call, n)) for n in (0, 1)]]
    expect(seen == [[False, False], [True, True]], "a device saw another caller's state")


@scenarios.race("another device's state")
@on_devices
def two_devices_of_one_backward_keep_apart(sim):
    inside, looked, seen = threading.Event(), threading.Event(), []

    def hold():
        with torch.fx.traceback.preserve_node_meta():
            inside.set()
            wait(looked)

    def look():
        wait(inside)
        seen.append(has_meta())
        looked.set()

    losses = [sim.in_backward(sim.leaf(n), step).sum() for n, step in enumerate((hold, look))]
    torch.autograd.backward(losses)
    expect(seen == [False], "a device saw another device's state")


@scenarios.race(f"cannot enter context|{METRICS}")
@on_devices
def compiled_backward_on_two_devices_at_once(sim):
    both_inside = threading.Barrier(2, timeout=10)

    def meeting(graph, inputs):
        return work.make_boxed_func(lambda *args: (both_inside.wait(), graph.forward(*args))[1])

    backend = aot_autograd(fw_compiler=work.boxed, bw_compiler=meeting)
    compiled = torch.compile(lambda t: t.sin().sum(), backend=backend)
    torch.autograd.backward([compiled(sim.leaf(device)) for device in (0, 1)])


@scenarios.race()
@on_devices
def compile_on_a_device_thread_traces_its_backward_with_its_own_state(sim):
    """Tracing a joint graph is a backward within the device's task."""
    graphs = []

    def recording(graph, inputs):
        graphs.append([(n.target, n.meta.get("stack_trace")) for n in graph.graph.nodes])
        return work.boxed(graph, inputs)

    table = {torch.ops.aten.cos.default: lambda t: (t + 1.57).sin()}
    backend = aot_autograd(fw_compiler=work.boxed, bw_compiler=recording, decompositions=table)
    for way in (lambda f, x: f(x), functools.partial(checkpoint, use_reentrant=True)):
        torch.compiler.reset()
        way(torch.compile(lambda t: t.sin(), backend=backend), sim.leaf()).sum().backward()
    expect(len(graphs) == 2 and graphs[0] == graphs[1], f"the backward graphs differ: {graphs}")


@scenarios.race()
@on_devices
def backward_within_a_devices_task_keeps_its_state(sim):
    seen = []

    def inner(multithreading):
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(multithreading):
            loss = sim.in_backward(sim.leaf(), lambda: seen.append(has_meta())).sum()
            loss.register_hook(lambda gradient: seen.append(has_meta()))
            loss.backward()

    with torch.fx.traceback.preserve_node_meta():
        for multithreading in (True, False):
            sim.in_backward(sim.leaf(), functools.partial(inner, multithreading)).sum().backward()
    expect(seen == [True] * 4, f"the device's thread saw {seen}")


@scenarios.race()
@on_devices
def hooks_on_the_loss_see_the_caller(sim):
    seen, loss = [], sim.leaf().sum()
    loss.register_hook(lambda gradient: seen.append(has_meta()))
    loss.grad_fn.register_prehook(lambda gradients: seen.append(has_meta()))
    with torch.fx.traceback.preserve_node_meta():
        loss.backward()
    expect(seen == [True, True], f"the device's thread saw {seen}")


@scenarios.race("would wait for a device")
@on_devices
def backend_runs_backward_while_its_device_waits_to_compile(sim):
    cold = torch.compile(lambda t: t.sin(), backend="eager")
    loss = checkpoint(cold, sim.leaf(), use_reentrant=True).sum()  # the recompute compiles again
    recomputing, workers = threading.Event(), []
    loss.register_hook(lambda gradient: recomputing.set())

    def checking(graph, inputs):
        if not workers:
            workers.append(Worker(loss.backward))
            wait(recomputing)
            ran_on = []
            x = sim.leaf()
            x.register_hook(lambda gradient: ran_on.append(sim.on_device_thread()))
            # On stock PyTorch this would hang for good if it queued behind the recompute.
            expect(_needs_no_device_thread(), "a backend's backward would wait for a device")
            x.sum().backward()
            expect(ran_on == [False], "a backend's backward ran on a device's thread")
        return graph.forward

    torch.compile(lambda t: t.cos(), backend=checking)(work.X)
    workers[0].result()


def _needs_no_device_thread():
    seen, x = [], torch.ones((), requires_grad=True)
    x.register_hook(lambda gradient: seen.append(torch._C._is_multithreading_enabled()))
    x.backward()
    return seen == [False]


@scenarios.race("another thread count")
def device_thread_has_its_callers_thread_count():
    need(torch, "accelerator")
    import stand_in

    counts = []
    for count in (1, 2, 1):
        torch.set_num_threads(count)
        note = lambda: counts.append(torch.get_num_threads())  # noqa: E731
        block = lambda x, note=note: (note(), x.sin())[1]  # noqa: E731
        torch.utils.checkpoint.checkpoint(
            block, stand_in.leaf(), use_reentrant=False
        ).sum().backward()
    expect(counts == [1, 1, 2, 2, 1, 1], "the recompute had another thread count")


@scenarios.as_on_stock()
def warnings_keep_their_places():
    class Warns(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: gradient)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        Warns.apply(X.clone().requires_grad_()).sum().backward(create_graph=True)  # from C++
        for name in [key for key, e in config._config.items() if getattr(e, "deprecated", 0)][:1]:
            config._config[name]._deprecation_warned = False
            setattr(config, name, config._config[name].default)
    assert caught
    return [warning.filename for warning in caught]


@pytest.mark.parametrize("disable", ["", "1"])
def test_the_engine_may_change_threads_in_mid_race(disable):
    """It starts another whenever the last is not yet back in its pool, so keep that one busy."""
    code = """
        import os, threading, torch
        from fxtl_autopatch._patches.support.autograd_threads import race as tracing
        from fxtl_autopatch._races import harness
        busy, done = threading.Event(), threading.Event()

        def descend(depth):
            if not depth:
                busy.set()
                return harness.wait(done)
            with torch.enable_grad():
                loss = torch.ones((), requires_grad=True).clone()
                loss.register_hook(lambda _: descend(depth - 1))
                loss.backward()

        def expect_then_occupy(condition, otherwise):
            harness.expect(condition, otherwise)
            tracing.expect = harness.expect
            global worker
            worker = harness.Worker(lambda: descend(64))
            harness.wait(busy)

        tracing.expect = expect_then_occupy
        try:
            tracing.engine_thread_sees_its_callers_state()
        finally:
            done.set()
            worker.result()
        print("clean", flush=True)
        os._exit(0)  # on stock too, an exit just after the engine's threads have run can abort
    """
    assert python(code, FXTL_DISABLE=disable).stdout.strip() == "clean"
