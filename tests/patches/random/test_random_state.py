"""The races of random_state, its checks for harm and its known limits."""

import contextlib
import random
import shutil
import tempfile
import threading
from contextlib import suppress
from functools import partial
from random import random as imported_by_name
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch._dynamo.testing import rand_strided
from torch.utils.checkpoint import checkpoint

from fxtl_autopatch._patches.random.random_state.race import draws_do_not_repeat
from fxtl_autopatch._races import work
from fxtl_autopatch._races.harness import (
    TIMEOUT,
    Counting,
    Enough,
    Gate,
    Skip,
    Worker,
    during,
    expect,
    start,
)
from fxtl_autopatch._races.work import X
from patches.scenarios import Scenarios
from patches.shared.draws import draw

scenarios = Scenarios("random_state")


for _name, _draw, _holder in (
    ("torch_draws_during_aot_trace", lambda: torch.rand(4).tolist(), work.aot_trace),
    ("torch_draws_during_export", lambda: torch.rand(4).tolist(), work.export),
    ("python_draws_during_backend", random.random, work.backend),
    ("python_draws_during_aot_trace", random.random, work.aot_trace),
):
    scenarios.race("drawn twice", name=_name)(partial(draws_do_not_repeat, _draw, _holder))


@scenarios.harmless()
def python_draws_during_export():
    draws_do_not_repeat(random.random, work.export)


@scenarios.race("seed was lost")
def seed_survives_compile() -> None:
    def seed() -> None:
        torch.manual_seed(7)
        random.seed(7)

    seed()
    gate, wanted = Gate(), (torch.rand(1).item(), random.random())
    during(gate, work.backend(gate), seed)
    expect((torch.rand(1).item(), random.random()) == wanted, "the seed was lost")


@scenarios.race("another dropout mask")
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


@scenarios.race("did nothing")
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


@scenarios.race("drawn twice")
def python_draws_during_a_compile_that_calls_random():
    def holder(gate):
        return lambda: torch.compile(lambda t: t * random.random(), backend=Counting(gate))(X)

    gate = Gate()
    random.seed(0)
    first, second = during(gate, holder(gate), random.random)
    repeated = torch.allclose(first, X * second) or random.random() == second
    expect(not repeated, "the same numbers were drawn twice")


@scenarios.as_on_stock()
def python_state_is_set_after_a_skipped_frame_beside_a_backend():
    if torch.__version__ < "2.12":
        raise Skip("this torch does not rewind Python's generator from C++")

    def offers_a_frame():
        return random.Random(0).triangular()  # which Dynamo turns down without taking its lock

    def call_then_repeat():
        compiled()
        gate.opened.set()
        compiling.result()
        state, first = random.getstate(), random.random()
        random.setstate(state)
        return random.random() == first

    gate, compiled = Gate(), torch.compile(offers_a_frame, backend="eager")
    torch._dynamo.eval_frame.skip_code(offers_a_frame.__code__)
    compiling = start(work.backend(gate), gate)
    return Worker(call_then_repeat).result()


@scenarios.race("drawn twice")
def backend_draws_beside_another_thread():
    def drawing(graph, inputs):
        both()
        gate.stop()
        return graph.forward

    def both():
        return draw(), random.random()

    torch.manual_seed(0), random.seed(0)
    gate, wanted = Gate(), [both(), both()]
    torch.manual_seed(0), random.seed(0)
    first = during(gate, lambda: torch.compile(lambda t: t + 1, backend=drawing)(X), both)[1]
    expect([first, both()] == wanted, "the backend's draws stayed, or others were drawn twice")


@scenarios.race("another GPU's generator")
def compile_leaves_another_gpus_generator_alone():
    """The current device is a GPU on which another thread draws. The graph is not on it."""
    state, gate, reads = torch.zeros(1), Gate(), []
    cuda = {
        "is_available": lambda: True,
        "is_current_stream_capturing": lambda: False,
        "get_rng_state": lambda: reads.append(gate.reached) or state.clone(),
        "set_rng_state": state.copy_,
    }
    compiled = torch.compile(lambda t: t + 1, backend=Counting(gate))
    torch.compile(lambda t: t + 2, backend="eager")(X)  # fills the caches that ask for a GPU
    no_streams = mock.patch.object(getattr(torch, "accelerator", mock.Mock()), "is_available", bool)
    with mock.patch.multiple(torch.cuda, **cuda), no_streams:
        during(gate, lambda: compiled(X), lambda: state.add_(1))
    expect(state == 1, "another GPU's generator was rewound")
    expect(reads and not any(reads), "a read that stock does not make can deadlock with the thread")


def stream_around(backend, neighbour, function=lambda t: t.sin() * random.random()):
    """The seeded numbers that follow a compile, with another thread alive that draws none."""
    stop, started = threading.Event(), threading.Event()

    def live():
        started.set()
        neighbour(stop)

    threading.Thread(target=live, daemon=True).start()
    assert started.wait(TIMEOUT)
    drawn = []
    for _ in ("cold cache", "warm cache"):
        torch.compiler.reset()
        torch.manual_seed(0)
        random.seed(0)
        torch.compile(function, backend=backend)(X)
        drawn.append((torch.rand(2).tolist(), random.random()))
    stop.set()
    return drawn


def idle(stop):
    stop.wait(TIMEOUT)


def ticking(stop):
    while not stop.wait(0.001):
        pass


def benchmarking(graph, inputs):
    rand_strided((4,), (1,))
    return graph.forward


def drawing(graph, inputs):
    torch.rand(3), random.random()
    return graph.forward


scenarios.as_on_stock(name="seeded_stream_beside_idle_thread")(
    partial(stream_around, drawing, idle)
)


scenarios.as_on_stock(name="seeded_stream_beside_busy_thread")(
    partial(stream_around, benchmarking, ticking)
)


@scenarios.as_on_stock()
def seeded_stream_under_inductor():
    if not shutil.which("g++"):
        raise Skip("Inductor needs a C++ compiler")
    with tempfile.TemporaryDirectory() as cache, contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict("os.environ", TORCHINDUCTOR_CACHE_DIR=cache))
        stack.enter_context(torch._inductor.config.patch({"cpp.vec_isa_ok": False}))
        # Matrix products need no C++ build, which keeps this quick.
        return stream_around("inductor", ticking, lambda t: (t @ t.T, random.random()))


def _lazy_model_beside(neighbour):
    model = nn.Sequential(nn.LazyLinear(4), nn.Dropout(0.5))
    return stream_around("aot_eager", neighbour, model)


scenarios.as_on_stock(name="lazy_module_beside_busy_thread")(partial(_lazy_model_beside, ticking))


@scenarios.as_on_stock()
def own_draws_are_undone_beside_busy_thread():
    threading.Thread(target=ticking, args=(threading.Event(),), daemon=True).start()
    torch.manual_seed(0)
    with torch._dynamo.utils.preserve_rng_state():
        torch.rand(3)
        Worker(int).result()
    return torch.rand(2).tolist()


@scenarios.as_on_stock()
def cuda_graph_warm_up_is_undone():
    """Only the capture is a stand-in. Like the real one, it runs the model first."""
    from torch._inductor import compile_fx

    def capture(model, inputs, *args, **kwargs):
        model(inputs)
        Worker(int).result()
        return model

    facts = {"device_index": 0, "stack_traces": [], "is_backward": False, "is_inference": False}
    compile_fx.cudagraphify_impl = capture
    with torch._inductor.config.patch({"triton.cudagraph_trees": False}):
        graphed = compile_fx.cudagraphify(lambda inputs: torch.rand(2), [X], **facts)
    torch.manual_seed(0)
    return graphed([X]).tolist()


@scenarios.race("a draw was repeated")
def python_draw_during_a_failed_compile():
    gate = Gate()

    def backend(graph, inputs):
        gate.stop()
        raise Enough

    def compiling():
        with suppress(Enough):
            torch.compile(lambda t: t + 1, backend=backend)(X)

    expect(during(gate, compiling, random.random)[1] != random.random(), "a draw was repeated")


@scenarios.race("drawn twice")
def backend_draws_by_an_imported_name():
    def backend(graph, inputs):
        imported_by_name()
        gate.stop()
        return graph.forward

    gate, wanted = Gate(), random.Random(0)
    random.seed(0)
    first = during(gate, lambda: torch.compile(lambda t: t + 1, backend=backend)(X), random.random)
    found = first[1], random.random()
    expect(found == (wanted.random(), wanted.random()), "its draw stayed, or one was drawn twice")
