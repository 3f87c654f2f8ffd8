"""The races of data_parallel, its checks for harm and its known limits."""

import threading

import torch

from fxtl_autopatch._patches.gpu.data_parallel.race import (
    ORDERS,
    REPLICAS,
    Net,
    like_the_uncompiled_model,
    on_the_cpu,
)
from fxtl_autopatch._races.harness import TIMEOUT, Skip, expect
from patches.scenarios import Scenarios

scenarios = Scenarios("data_parallel")


def layers():
    return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh())


@scenarios.race("Error in replica")
def replicas_of_a_compiled_model():
    for make in (Net, layers):
        torch.compiler.reset()
        like_the_uncompiled_model(make(), ORDERS["inner"])


@scenarios.race("ran eagerly|Failed running call_module")
def replicas_of_a_compiled_data_parallel():
    for make in (Net, layers):
        torch.compiler.reset()
        like_the_uncompiled_model(make(), ORDERS["outer"])


@scenarios.race("another's weights")
def replicas_with_a_compiled_forward():
    like_the_uncompiled_model(Net(), ORDERS["forward"])


@scenarios.race("Error in replica")
def replicas_with_a_compiled_part():
    def with_compiled_part(model, wrap, **options):
        return wrap(torch.nn.Sequential(torch.compile(model, **options), torch.nn.Identity()))

    like_the_uncompiled_model(Net(), with_compiled_part)


@scenarios.race("ran eagerly|Failed running call_module")
def replicas_inside_a_compiled_function():
    def in_a_function(model, wrap, **options):
        parallel = wrap(model)
        return torch.compile(lambda x: parallel(x), **options)

    like_the_uncompiled_model(Net(), in_a_function)


def _features_are_all_kept(order):
    def backend(graph, inputs):
        def run(*args):  # no replica goes on until all have begun their graphs
            if is_warm:
                all_replicas.wait()
            return graph.forward(*args)

        return run

    features, model, is_warm = [], Net(), False
    all_replicas = threading.Barrier(REPLICAS, timeout=TIMEOUT)
    model.layer.register_forward_hook(lambda layer, inputs, output: features.append(output))
    with on_the_cpu() as wrap:
        parallel = ORDERS[order](model, wrap, backend=backend)
        for step in range(3):
            is_warm = step > 0
            features.clear()
            parallel(torch.ones(REPLICAS, 4))
            expect(len(features) == REPLICAS, "a replica's features were dropped")


@scenarios.harmless()
def hook_of_a_compiled_data_parallel_fills_a_list():
    if torch.__version__ < "2.5":
        raise Skip("stock runs the replicas on fake tensors here, in threads that race")
    _features_are_all_kept("outer")


@scenarios.race("Error in replica")
def hook_of_a_compiled_models_replicas_fills_a_list():
    _features_are_all_kept("inner")
