"""The races of thread_tracking, its checks for harm and its known limits."""

import asyncio
import gc
import os
import threading
import warnings
import weakref
from concurrent import futures
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

import torch
import torch.nn.attention

from fxtl_autopatch._races import work
from fxtl_autopatch._races.harness import (
    TIMEOUT,
    Counting,
    Gate,
    Worker,
    expect,
    wait,
)
from fxtl_autopatch._races.work import X
from fxtl_autopatch._state import helpers
from patches.neighbours import Exporter
from patches.scenarios import Scenarios
from patches.shared.draws import draw, from_seed
from patches.shared.threads import python_calls

scenarios = Scenarios("thread_tracking")


@scenarios.when_patched()
def finished_thread_is_freed():
    compiled = torch.compile(lambda t: t + 2, backend="eager")
    worker = Worker(lambda: compiled(work.X))
    worker.result()
    reference, worker = weakref.ref(worker), None
    gc.collect()
    expect(reference() is None, "a finished thread is kept alive")


@scenarios.harmless()
def freeing_a_future_runs_no_python():
    """Python would drop a Ctrl-C that landed in such code."""
    with ThreadPoolExecutor(1) as pool:
        futures = [pool.submit(int) for _ in range(3)]
    expect(python_calls(futures.clear) == 0, "a callback ran")


@scenarios.when_patched()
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


@scenarios.harmless()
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


@scenarios.when_patched()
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


@scenarios.harmless()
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


@scenarios.harmless()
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


@scenarios.harmless()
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


@scenarios.as_on_stock()
def done_callback_reads_the_future_before_its_waiter():
    def set_up():
        wait(may_begin)
        torch.manual_seed(1)
        torch.set_default_dtype(torch.float64)

    may_begin, logged = threading.Event(), threading.Event()
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float32)
    future = ThreadPoolExecutor(1).submit(set_up)
    future.add_done_callback(lambda done: (done.exception(), logged.set()))
    may_begin.set()
    wait(logged)
    future.result(TIMEOUT)
    return torch.initial_seed(), torch.get_default_dtype()


@scenarios.harmless()
def task_has_ended_before_it_is_awaited():
    async def awaiting():
        future = ThreadPoolExecutor(1).submit(torch.manual_seed, 7)
        futures.wait([future], TIMEOUT)
        await asyncio.wrap_future(future)
        return draw()

    torch.manual_seed(0)
    expect([asyncio.run(awaiting())] == from_seed(7, 1), "an awaited seed was lost")
