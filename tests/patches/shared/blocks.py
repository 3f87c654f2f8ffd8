"""The scenarios that every kind of `with` block must pass."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing.pool import ThreadPool
from typing import Any

import torch
from torch._dynamo import config
from torch.nn.utils import parametrize
from torch.utils import checkpoint

from fxtl_autopatch._compiler.config_options import is_per_context
from fxtl_autopatch._patches.switches.stance.race import runs_eagerly
from fxtl_autopatch._races.harness import (
    TIMEOUT,
    Gate,
    Skip,
    Worker,
    during,
    expect,
    need,
    start,
)


def stance(*args: Any, **kwargs: Any) -> Any:
    return need(torch.compiler, "set_stance")(*args, **kwargs)


def _early_stop_is_off():
    return checkpoint._enable_checkpoint_early_stop is False


# For each kind of block: its patch, how to open it, and how a thread can tell that it sees it.
BLOCKS = {
    "stance": (lambda: stance("force_eager"), runs_eagerly),
    "config_patch": (lambda: config.patch(suppress_errors=True), lambda: config.suppress_errors),
    "error_on_graph_break": (
        lambda: need(torch._dynamo, "error_on_graph_break")(True),
        lambda: torch._dynamo.utils._get_error_on_graph_break(),
    ),
    "checkpoint_switches": (
        lambda: checkpoint.set_checkpoint_early_stop(False),
        _early_stop_is_off,
    ),
    "parametrize_cache": (parametrize.cached, lambda: bool(parametrize._cache_enabled)),
}


def _unless_per_context(patch):
    if patch == "config_patch" and is_per_context():
        raise Skip("this torch keeps a patch to its thread by design")


def who_sees_a_block(patch, *, on_main_thread):
    _unless_per_context(patch)
    (block, sees), pool, gate = BLOCKS[patch], ThreadPoolExecutor(1), Gate()
    pool.submit(int).result(TIMEOUT)
    warm = ThreadPool(1)
    earlier = start(lambda: (gate.stop(), sees())[1], gate)

    def job():
        with block():
            gate.opened.set()
            helpers = [
                pool.submit(sees).result(TIMEOUT),
                warm.apply_async(sees).get(TIMEOUT),
                asyncio.run(asyncio.to_thread(sees)),
                Worker(lambda: Worker(sees).result()).result(),
            ]
            return helpers, earlier.result()

    helpers, old = job() if on_main_thread else Worker(job).result()
    expect(all(helpers), "a thread that works for the block did not see it")
    expect(not old, "a thread that was already running saw the block")
    expect(not pool.submit(sees).result(TIMEOUT), "the block outlasted its end")


def submitter_outranks_the_workers_starter(patch):
    _unless_per_context(patch)
    (block, sees), pool, gate = BLOCKS[patch], ThreadPoolExecutor(1), Gate()

    def start_the_worker():
        with block():
            pool.submit(int).result(TIMEOUT)
            gate.stop()

    seen = during(gate, start_the_worker, lambda: pool.submit(sees).result(TIMEOUT))[1]
    expect(not seen, "another thread's task saw the block")


def block_ends_in_another_thread(patch):
    _unless_per_context(patch)
    (block, sees), pools = BLOCKS[patch], [ThreadPoolExecutor(1), ThreadPoolExecutor(1)]

    def stream():
        with block():
            yield sees()

    generator = stream()
    expect(pools[0].submit(next, generator).result(TIMEOUT), "the block did not hold")
    pools[1].submit(next, generator, None).result(TIMEOUT)
    expect(not any([sees(), *(p.submit(sees).result(TIMEOUT) for p in pools)]), "the block stuck")


def add_scenarios_of_a_block(scenarios):
    """Who sees a block, and until when. Every kind of block must pass these."""
    patch = scenarios.patch
    for where, is_main in (("main_thread", True), ("worker", False)):
        scenarios.race("already running saw", name=f"{patch}_block_in_{where}")(
            partial(who_sees_a_block, patch, on_main_thread=is_main)
        )
    scenarios.race("task saw", name=f"{patch}_block_that_started_a_pool")(
        partial(submitter_outranks_the_workers_starter, patch)
    )
    scenarios.harmless(name=f"{patch}_block_ends_elsewhere")(
        partial(block_ends_in_another_thread, patch)
    )
