"""The races of config_inheritance, its checks for harm and its known limits."""

import asyncio
import contextvars
import functools
import sys
from concurrent.futures import ThreadPoolExecutor

import torch
from torch._dynamo import config

from fxtl_autopatch._compiler.config_options import is_per_context
from fxtl_autopatch._races.harness import (
    TIMEOUT,
    Skip,
    Worker,
    expect,
)
from patches.scenarios import Scenarios
from patches.shared.devices import on_devices

scenarios = Scenarios("config_inheritance")


@scenarios.race("limit is 8")
def scoped_values_are_not_handed_on() -> None:
    config.cache_size_limit = 64
    with config.patch(cache_size_limit=3, verbose=True):
        config.verbose = "undone with the patch"
        limit = Worker(lambda: config.cache_size_limit).result()
        expect(limit == (64 if is_per_context() else 3), f"a new thread's limit is {limit}")
    expect(not Worker(lambda: config.verbose).result(), "an undone assignment was handed on")


def _limit():
    return config.cache_size_limit


@scenarios.race("running pool's")
def assignments_are_live():
    pool, default = ThreadPoolExecutor(1), _limit()

    def in_pool(read=_limit):
        return pool.submit(read).result(TIMEOUT)

    def temporarily():
        with config.patch(cache_size_limit=3), torch._dynamo.utils.disable_cache_limit():
            pass

    before = in_pool(config.get_hash)
    config.specialize_int = True
    expect(in_pool(config.get_hash) != before, "a running pool's hash of the options is stale")
    for value in (64, 65, default):
        in_pool(temporarily)  # torch's restore must not pin what it found
        config.cache_size_limit = value
        expect(in_pool() == value, f"a running pool's limit is {in_pool()}, not {value}")


@scenarios.race("not handed on")
def workers_assignment_reaches_its_own_threads():
    def parent():
        config.cache_size_limit = 64
        return Worker(_limit).result()

    default = _limit()
    expect(Worker(parent).result() == 64, "a worker's assignment was not handed on")
    if is_per_context():
        expect((_limit(), Worker(_limit).result()) == (default, default), "it went too far")


@scenarios.race("not handed on")
def tasks_assignment_ends_with_the_task():
    if not is_per_context():
        raise Skip("assignments are process-wide on this torch")

    def in_a_thread():
        return contextvars.Context().run(lambda: Worker(_limit).result())

    async def task():
        config.cache_size_limit = 64
        return in_a_thread()

    default = _limit()
    expect(asyncio.run(task()) == 64, "a task's assignment was not handed on")
    expect(in_a_thread() == default, "an assignment outlasted its task")


@scenarios.race("missed a worker")
def options_changed_in_other_ways_reach_workers():
    config.reorderable_logging_functions.add(print)
    expect(
        Worker(lambda: print in config.reorderable_logging_functions).result(),
        "a change in place missed a worker",
    )
    torch.use_deterministic_algorithms(True)
    read = lambda: getattr(torch._inductor.config, "deterministic", None)  # noqa: E731
    expect(Worker(read).result() == read(), "a torch function's assignment missed a worker")


@scenarios.race("missed a worker")
def notebook_cell_reaches_workers():
    if sys.version_info < (3, 11):
        raise Skip("tasks cannot share a context before Python 3.11")

    async def cell():
        config.cache_size_limit = 64

    async def kernel():
        await asyncio.get_running_loop().create_task(cell(), context=notebook)

    notebook = contextvars.copy_context()
    asyncio.run(kernel())
    expect(Worker(_limit).result() == 64, "a cell's assignment missed a worker")


@scenarios.race("limits were")
@on_devices
def device_thread_obeys_the_limit(sim):
    seen = []
    config.cache_size_limit = 64
    look = functools.partial(sim.in_backward, action=lambda: seen.append(config.cache_size_limit))
    look(sim.leaf()).sum().backward()
    with config.patch(cache_size_limit=3):
        look(sim.leaf()).sum().backward()
    expect(seen == [64, 3], f"the device's limits were {seen}")


@scenarios.as_on_stock()
def tasks_of_one_thread_share_its_state():
    async def main():
        with torch.fx.traceback.preserve_node_meta():
            return await asyncio.create_task(look())

    async def look():
        return torch.fx.traceback.has_preserved_node_meta()

    return asyncio.run(main())
