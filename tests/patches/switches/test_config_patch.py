"""The races of config_patch, its checks for harm and its known limits."""

import copy
import pickle
from functools import partial

import torch
from torch._dynamo import config

from fxtl_autopatch._races import work
from fxtl_autopatch._races.harness import Worker, crossed, expect
from fxtl_autopatch._races.work import X, inside
from patches.scenarios import Scenarios
from patches.shared.blocks import add_scenarios_of_a_block
from patches.shared.tracers import error_of

scenarios = Scenarios("config_patch")


@scenarios.race("AssertionError: (in __enter__|prior should be empty)")
def overlapping_config_patches() -> None:
    patch = config.patch(suppress_errors=True)  # one object, as when it decorates a function
    crossed(inside(lambda: patch), inside(lambda: patch))
    expect(not config.suppress_errors, "the option stuck")


@scenarios.race("stuck")
def overlapping_dynamic_calls() -> None:
    crossed(partial(work.running, dynamic=True), partial(work.running, dynamic=True))
    expect(config.assume_static_by_default, "dynamic=True stuck")


add_scenarios_of_a_block(scenarios)


@scenarios.race("leaked")
def torchs_own_patch_on_the_main_thread_is_private():
    def backend(graph, inputs):
        def run(*args):
            static = Worker(lambda: config.assume_static_by_default).result()
            expect(static, "dynamic=True leaked")
            return graph.forward(*args)

        return run

    torch.compile(lambda t: t + 1, backend=backend, dynamic=True)(X)


@scenarios.as_on_stock()
def config_patches():
    patch = config.patch(verbose=True)
    with patch:
        twice = error_of(lambda: [patch.__enter__(), patch.__exit__(None, None, None)])
        config.verbose, config.suppress_errors = "inner", True
        inside = config.verbose, copy.deepcopy(config.get_config_copy())["verbose"]
    missing = error_of(config.patch(no_such_option=1).__enter__)
    saved = pickle.loads(torch._functorch.config.save_config())
    return twice, inside, config.verbose, config.suppress_errors, missing, len(saved)
