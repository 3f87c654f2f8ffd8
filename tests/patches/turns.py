"""The wrappers on threads and pools, and the bookkeeping of the random streams."""

import gc
import itertools
import os
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool
from queue import SimpleQueue
from random import random as imported_by_name

import torch
from torch.utils.checkpoint import checkpoint

from fxtl_autopatch._races.harness import (
    TIMEOUT,
    Gate,
    Worker,
    during,
    expect,
    scenario,
    start,
    wait,
)
from fxtl_autopatch._races.work import X
from fxtl_autopatch._state import helpers

from .neighbours import Exporter
from .streams import draw


def python_calls(work):
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    try:
        work()
    finally:
        sys.setprofile(None)
    return len(calls)


def from_seed(seed, count):
    generator = torch.Generator().manual_seed(seed)
    return [torch.rand(4, generator=generator).tolist() for _ in range(count)]


@scenario("(unharmed)")
def draws_run_no_python_until_there_is_something_to_keep_apart():
    torch.manual_seed(0)
    for function in (lambda t: t.sin(), lambda t: t.cos()):  # tqdm's monitor starts in the first
        torch.compile(function, backend="aot_eager")(X)
    checkpoint(torch.nn.Dropout(), X.clone().requires_grad_(), use_reentrant=False).sum().backward()
    Exporter(int)
    torch.manual_seed(0)
    Worker(draw).result()
    expect(python_calls(lambda: torch.rand(1)) == 1, "a draw went through Python")


@scenario("(unharmed)")
def freeing_a_future_runs_no_python():
    """Python would drop a Ctrl-C that landed in such code."""
    with ThreadPoolExecutor(1) as pool:
        futures = [pool.submit(int) for _ in range(3)]
    expect(python_calls(futures.clear) == 0, "a callback ran")


@scenario("(unharmed)")
def paired_transforms_in_threads_that_nobody_joins():
    def request():
        state, noise = torch.get_rng_state(), []
        for _ in ("image", "mask"):
            torch.set_rng_state(state.clone())
            noise.append(draw())
        answers.put(noise)

    torch.manual_seed(0)
    answers = SimpleQueue()
    for wanted in from_seed(0, 3):
        threading.Thread(target=request).start()
        expect(answers.get(timeout=TIMEOUT) == [wanted] * 2, "a request got other noise")


@scenario("random_streams", "other noise|drawn twice")
def paired_transform_beside_a_prefetcher():
    def transform():
        state, image = torch.get_rng_state(), [draw()]
        gate.stop()
        image.append(draw())
        torch.set_rng_state(state)
        return image, [draw(), draw()], draw()

    gate = Gate()
    (image, mask, later), prefetched = during(gate, transform, draw)
    expect(image == mask, "the mask got other noise")
    expect(len({*map(tuple, [*image, later, prefetched, draw()])}) == 5, "numbers were drawn twice")


@scenario("random_streams", "drawn twice")
def larger_draw_after_fork_rng_runs_into_nobodys_numbers():
    def forking():
        with torch.random.fork_rng(devices=[]):
            torch.rand(1)
            gate.stop()
        return draw()

    gate = Gate()
    own, other = during(gate, forking, draw)
    expect({*own}.isdisjoint(other), "numbers were drawn twice")


@scenario("(unharmed)")
def waiters_of_a_seeded_threads_tasks_draw_different_numbers():
    def dispatch():
        torch.manual_seed(0)
        return [pool.submit(int) for _ in range(3)]

    with ThreadPoolExecutor(3) as pool:
        futures, gate, box = SimpleQueue(), Gate(), []
        dispatcher = start(lambda: (box.extend(dispatch()), gate.stop()), gate)
        waiters = [Worker(lambda: (futures.get().result(), draw())[1]) for _ in box]
        gate.opened.set()
        dispatcher.result()
        list(map(futures.put, box))
        expect(len({tuple(waiter.result()) for waiter in waiters}) == 3, "draws were repeated")


@scenario("random_streams", "took a streaming")
def streaming_thread_outlasts_its_request():
    def stream():
        first = draw()
        gate.stop()
        return [first, draw()]

    def request():
        torch.manual_seed(7)
        return start(stream, gate)

    gate = Gate()
    with ThreadPoolExecutor(1) as pool:
        streamer = pool.submit(request).result(TIMEOUT)
        pool.submit(draw).result(TIMEOUT), draw()
    gate.opened.set()
    expect(streamer.result() == from_seed(7, 2), "a later request took a streaming one's numbers")


@scenario("random_state", "drawn twice")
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


@scenario("(fault)")
def chain_of_done_callbacks_costs_the_same_at_the_end():
    def task(number, attached):
        wait(attached)
        torch.manual_seed(number), torch.get_rng_state()
        if number in (50, 10_000):
            gc.collect()
            costs.append((python_calls(lambda: pool.submit(int)), len(gc.get_objects())))

    def submit(number):
        attached = threading.Event()
        following = (lambda _: submit(number + 1)) if number < 10_000 else (lambda _: done.set())
        pool.submit(task, number, attached).add_done_callback(following)
        attached.set()

    pool, done, costs = ThreadPoolExecutor(2), threading.Event(), []
    submit(1)
    wait(done)
    (calls, objects), (late_calls, late_objects) = costs
    expect(late_calls < 2 * calls and late_objects < objects + 500, f"it grew: {costs}")


@scenario("(fault)")
def finished_future_holds_one_stream_and_only_if_it_seeded():
    def streams():
        gc.collect()
        return sum(type(each).__name__ in ("Stream", "Mark") for each in gc.get_objects())

    with ThreadPoolExecutor(2) as pool:
        pool.submit(torch.default_generator.manual_seed, 0), pool.submit(torch.seed).result(TIMEOUT)
        before = streams()
        unseeded = [pool.submit(lambda: (torch.get_rng_state(), draw())) for _ in range(50)]
    expect(
        streams() <= before + 2 and all(f.done() for f in unseeded), "unseeded futures hold some"
    )
    with ThreadPoolExecutor(2) as pool:
        seeded = [pool.submit(torch.manual_seed, number) for number in range(50)]
    each = 2 if torch._C._has_cuda else 1  # a GPU's is only a seed until CUDA starts
    expect(streams() <= before + each * len(seeded) + 2, "seeded futures hold several")


def interrupted_at(place, work):
    """A Ctrl-C at the start of a Python function, or on the return from one of C's."""
    places = itertools.count()

    def profile(frame, event, argument):
        if work is os.fork and "fxtl_autopatch" not in frame.f_globals.get("__name__", ""):
            return  # other packages' handlers do not survive this
        if event == "call" and sys.version_info < (3, 11) and frame.f_lasti >= 0:
            return  # here an error in a resumed generator would skip its `finally`; no signal does
        if event in ("call", "c_return") and next(places) == place:
            raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        work()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return next(places) > place


@scenario("(fault)")
def interrupt_anywhere_in_a_fork_or_in_fork_rng():
    def forked():
        with torch.random.fork_rng(devices=[]):
            draw()

    orders, answers, parent = SimpleQueue(), SimpleQueue(), os.getpid()
    Worker(lambda: [answers.put(draw()) for _ in iter(orders.get, None)])
    sys.unraisablehook = lambda error: None  # Python ignores what a fork's handlers raise
    forked(), gc.freeze()
    for work in (forked, os.fork):
        for place in itertools.takewhile(lambda n, w=work: interrupted_at(n, w), range(5000)):
            if os.getpid() != parent:
                os._exit(0)
            gc.collect(), torch.manual_seed(place), orders.put(True)
            found = [answers.get(timeout=TIMEOUT), draw()]
            expect(found == from_seed(place, 2), f"something was left open at place {place}")
        if os.getpid() != parent:
            os._exit(0)


@scenario("(unharmed)")
def fork_beside_a_submit_that_starts_a_worker():
    class SlowName(str):
        def __str__(self):  # submit() holds the executors' lock here, which a fork wants
            starting.set()
            wait(forking)
            return "worker"

    forking, starting, pool = threading.Event(), threading.Event(), ThreadPoolExecutor(4)
    os.register_at_fork(before=forking.set)
    pool._thread_name_prefix = SlowName("worker")
    submitter = Worker(lambda: pool.submit(int).result(TIMEOUT))
    wait(starting)
    Worker(lambda: os.waitpid(os.fork() or os._exit(0), 0)).result()
    submitter.result()


@scenario("(fault)")
def fault_in_the_bookkeeping_stops_no_call():
    class Broken:
        def __getattr__(self, name):
            raise ValueError("a fault of ours")

    import anyio.to_thread

    helpers.listeners.append(Broken())
    with ThreadPoolExecutor(1) as executor, ThreadPool(1) as pool:
        found = [Worker(lambda: 1).result(), executor.submit(abs, -2).result(TIMEOUT)]
        found += [pool.apply(abs, (-3,)), *pool.map(func=abs, iterable=[-4]), *pool.imap(abs, [-5])]
    found.append(anyio.run(anyio.to_thread.run_sync, abs, -6))
    expect(found == [1, 2, 3, 4, 5, 6], "a call was lost")
