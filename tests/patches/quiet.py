"""Programs whose threads never race, however they wait, and handlers that wait for a thread."""

import asyncio
import concurrent.futures
import gc
import inspect
import itertools
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool
from queue import SimpleQueue

import torch
from torch.utils.checkpoint import checkpoint

from fxtl_autopatch._races import work
from fxtl_autopatch._races.harness import (
    TIMEOUT,
    Counting,
    Gate,
    Worker,
    during,
    expect,
    scenario,
    start,
    wait,
)
from fxtl_autopatch._races.libraries import library
from fxtl_autopatch._races.work import X

from .neighbours import Exporter, in_an_unjoined_thread
from .streams import draw
from .turns import from_seed, interrupted_at, python_calls


def in_an_untaken_task(pool, function):
    found = []
    concurrent.futures.wait([pool.submit(lambda: found.append(function()))], TIMEOUT)
    return found[0]


@scenario("(unharmed)")
def seed_outlives_a_job_that_nobody_waits_for():
    torch.default_generator.set_state(torch.default_generator.get_state())
    with ThreadPoolExecutor(3) as pool:
        for seed, run in enumerate([in_an_unjoined_thread, lambda f: in_an_untaken_task(pool, f)]):
            run(lambda seed=seed, run=run: run(lambda: torch.manual_seed(seed)))
            expect([run(draw), draw(), run(draw)] == from_seed(seed, 3), "a seed was lost")


@scenario("(unharmed)")
def later_requests_get_the_newest_seed_under_a_seeded_server():
    torch.manual_seed(0)
    with ThreadPoolExecutor(2) as pool:
        ways = [in_an_unjoined_thread, lambda f: in_an_untaken_task(pool, f)]
        for seed, (seeding, drawing) in enumerate(itertools.product(ways, ways), 1):
            seeding(lambda seed=seed: torch.manual_seed(seed))
            expect([drawing(draw), drawing(draw)] == from_seed(seed, 2), "a seed was lost")
        torch.manual_seed(9)
        expect([way(draw) for way in ways] == from_seed(9, 2), "the server's new seed was lost")


@scenario("random_streams", "the sampler's numbers")
def seeded_trainer_keeps_its_stream_when_a_sampler_ends():
    torch.manual_seed(1)
    first = draw()
    in_an_unjoined_thread(lambda: (torch.manual_seed(0), draw()))
    Worker(int).result()
    expect([first, draw()] == from_seed(1, 2), "the trainer went on with the sampler's numbers")


@scenario("random_streams", "drawn twice")
def unseeded_trainer_is_not_rewound_by_samplers_that_end():
    def sample():
        torch.manual_seed(0)
        found.append(ask())

    ask, found = _server(draw), []
    for _ in range(3):
        in_an_unjoined_thread(sample)
        found.append(ask())
    expect(len({*map(tuple, found)}) == 6, "numbers were drawn twice")


def _server(answer):
    orders, answers = SimpleQueue(), SimpleQueue()
    Worker(lambda: [answers.put(answer()) for _ in iter(orders.get, None)])
    return lambda: (orders.put(True), answers.get(timeout=TIMEOUT))[1]


@scenario("(unharmed)")
def owner_of_a_stream_rewinds_its_batch_thread():
    def train():
        torch.manual_seed(1)
        ask, state = _server(draw), torch.get_rng_state()
        first = ask(), draw()
        for same_or_copy in (state, state.clone()):
            torch.set_rng_state(same_or_copy)
            expect((ask(), draw()) == first, "the step after the restore drew other numbers")

    train(), Worker(train).result()


@scenario("(unharmed)")
def seeded_starter_awaits_a_seed_or_takes_it_in_chunks():
    async def awaiting():
        await asyncio.to_thread(torch.manual_seed, 7)
        return draw()

    torch.manual_seed(0)
    expect([asyncio.run(awaiting())] == from_seed(7, 1), "an awaited seed was lost")
    with warnings.catch_warnings(record=True) as caught, ThreadPool(1) as pool:
        warnings.simplefilter("always")
        for seed, method in enumerate([pool.imap, pool.imap_unordered]):
            list(method(torch.manual_seed, [9, 9, seed], chunksize=2))
            expect([draw()] == from_seed(seed, 1) and not caught, "a seed was lost, or it warned")


def _branch(x):
    return torch.dropout(x, 0.5, True) * x


def _ensemble(x):
    return torch.jit.wait(torch.jit.fork(_branch, x))


@scenario("(unharmed)")
def forked_script_draws_for_its_caller():
    def request():
        torch.manual_seed(3)
        x = torch.ones(32, requires_grad=True)
        (y := checkpoint(ensemble, x, use_reentrant=True)).sum().backward()
        return y.tolist(), torch.equal(x.grad, 2 * y)

    ensemble = torch.jit.script(_ensemble)
    first, second = Worker(request).result(), Worker(request).result()
    expect(first == second and first[1], "a branch drew from another stream than its caller's")


@scenario("(unharmed)")
def thread_with_attributes_of_its_own():
    class Odd(Exporter):
        def __len__(self):
            return 0

    for attributes in ({"_name": 0}, {"is_alive": True}, {"_stop": threading.Event()}):
        vars(Odd(lambda: (torch.manual_seed(0), torch.nn.Linear(1, 1)))).update(attributes)
        draw(), torch.get_rng_state(), torch.func.functional_call(work.Net(), {}, X)
        counting = Counting()
        torch.compile(work.Net(), backend=counting)(X)
        expect(counting.runs, "it ran eagerly")


@scenario("(unharmed)")
def compiles_own_side_effects_are_nobody_elses():
    class Model(torch.nn.Module):
        table, compiles = None, 0

        @torch.compiler.assume_constant_result
        def build(self):
            self.table = [1, 2]
            return True

        def forward(self, x):
            if self.table is None:
                self.build()
            return x * 2 + (self.compiles >= 0)

    def backend(graph, inputs):
        model.compiles += 1
        return graph.forward

    with ThreadPoolExecutor(1) as pool:
        model = pool.submit(Model).result(TIMEOUT)
        Exporter(int)
        vars(model).update(table=None, compiles=0)
        _until_all_wait()
        compiled = torch.compile(model, backend=backend)
        compiled(X), compiled(X)
    expect(model.compiles == 1, "the second call compiled again")


def _until_all_wait():
    """No event can say that a thread has got from its last signal into its wait."""
    for _ in range(100 * TIMEOUT):
        frames = sys._current_frames()
        del frames[threading.get_ident()]
        if {frame.f_code.co_name for frame in frames.values()} <= {"wait", "_worker"}:
            return
        threading.Event().wait(0.01)


@scenario("(unharmed)")
def result_costs_the_same_after_many_threads():
    def calls():
        future, done = pool.submit(lambda: (torch.manual_seed(1), Worker(int).result())), Gate()
        future.add_done_callback(lambda _: done.opened.set())
        wait(done.opened)
        return python_calls(future.result)

    with ThreadPoolExecutor(1) as pool:
        before, threads = calls(), []
        for seed in range(500):
            threads.append(Worker(lambda seed=seed: torch.default_generator.manual_seed(seed)))
            threads[-1].result()
        expect(calls() <= before + 10, "taking a result has become dearer")


@scenario("(unharmed)")
def libraries_beside_a_finished_task():
    from random import random

    accelerate, seed = library("accelerate"), library("lightning").pytorch.utilities.seed
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(accelerate.Accelerator, mixed_precision="bf16", cpu=True).result(
            TIMEOUT
        )
        expect(accelerate.Accelerator(cpu=True).mixed_precision == "bf16", "it has a second state")
        second = Worker(lambda: accelerate.Accelerator(cpu=True)).result()
        expect(vars(second.state) is vars(first.state), "a helper has a second state")
        with seed.isolate_rng():
            inside = random()
        expect(random() == inside, "Python's generator was not put back")


@scenario("isolated_draws", "drawn twice")
def isolate_rng_rewinds_no_helper_of_torchs_stream():
    ask = _server(draw)
    with library("lightning").pytorch.utilities.seed.isolate_rng():
        first = ask()
    expect(ask() != first, "numbers were drawn twice")


def _in_the_middle_of(work, handler):
    """Run the handler at each place in turn at which Python could run a signal's."""
    for place in itertools.count():
        places = itertools.count()

        def profile(frame, event, argument, place=place, places=places):
            if event in ("call", "c_return") and next(places) == place:
                handler()

        try:
            sys.setprofile(profile)
            result = work()
        finally:
            sys.setprofile(None)
        yield result
        if next(places) <= place:
            return


@scenario("(fault)")
def handler_waits_for_a_thread_that_draws():
    """Whether that thread shares the stream or has its own, no number is lost or drawn twice."""

    def seeded():
        if not theirs:
            torch.manual_seed(2)
        return draw()

    def handler():
        ours.append(sharing())
        theirs.append(own())

    sys.modules["fxtl_autopatch._random.draw_lock"]._PATIENCE = 0.01
    sharing, own, ours, theirs = _server(draw), _server(seeded), [], []
    torch.manual_seed(1)
    for drawn in _in_the_middle_of(lambda: (torch.get_rng_state(), draw())[1], handler):
        ours.append(drawn)
        theirs.append(own())  # so that the next draw has to put its stream back in
    expect(sorted(ours) == sorted(from_seed(1, len(ours))), "the shared stream is out of step")
    expect(theirs == from_seed(2, len(theirs)), "the other stream is out of step")


@scenario("(unharmed)")
def finalizer_waits_for_a_thread_that_draws():
    class Loader:
        def __del__(self):
            answers.append(ask())

    def collect_inside(frame, event, argument):
        if event == "c_return" and "redispatch" in str(argument):
            loaders.clear()

    ask, answers, loaders = _server(draw), [], [Loader()]
    torch.get_rng_state(), gc.collect()
    sys.setprofile(collect_inside)
    draw()
    sys.setprofile(None)
    loaders.clear()
    expect(len(answers) == 1, "the thread never drew")


@scenario("random_streams", "another's stream")
def interrupt_as_routing_starts():
    def trial(seed):
        torch.manual_seed(seed)
        gate.stop()
        return draw()

    Exporter(int)
    for place in (10, 1000, 30_000):
        interrupted_at(place, torch.get_rng_state)
    gate = Gate()
    found = during(gate, lambda: trial(1), lambda: trial(2))
    expect(list(found) == from_seed(1, 1) + from_seed(2, 1), "a thread drew from another's stream")


@scenario("global_settings", "it is on")
def anomaly_detection_during_a_compile():
    gate = Gate()
    expect(not during(gate, work.aot_trace(gate), torch.is_anomaly_enabled)[1], "it is on")


@scenario("(alone)")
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


@scenario("(alone)")
def users_own_anomaly_detection_around_a_compile():
    x = torch.zeros(2, requires_grad=True)
    with torch.autograd.detect_anomaly():
        y = torch.compile(lambda t: t.sqrt() * 0, backend="aot_eager")(x)
        modes = torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()
        try:
            y.sum().backward()
        except RuntimeError as error:
            return modes, str(error)


@scenario("(unharmed)")
def quiet_starter_is_no_user_of_torch():
    def swap():
        tables = []
        net.linear.register_forward_hook(lambda layer, *_: tables.append(layer._parameters))
        torch.func.functional_call(net, {"linear.bias": X[0]}, X)
        return tables[0]

    net, gate = work.Net(), Gate()
    own = net.linear._parameters
    worker = start(lambda: (gate.stop(), swap())[1], gate)
    gate.opened.set()
    inspect.unwrap(threading.Thread.join)(worker, TIMEOUT)
    expect(worker.value is own, "the swap worked on a copy of the tables")
