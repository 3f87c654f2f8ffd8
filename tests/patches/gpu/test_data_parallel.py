"""The races of data_parallel, its checks for harm and its known limits."""

import threading
import warnings

import torch

from fxtl_autopatch._patches.gpu.data_parallel import _say_that_replicas_are_eager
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


@scenarios.race("another's weights")
def replicas_with_a_compiled_forward():
    like_the_uncompiled_model(Net(), ORDERS["forward"])


@scenarios.race("Error in replica")
def replicas_with_a_compiled_part():
    def with_compiled_part(model, wrap, **options):
        return wrap(torch.nn.Sequential(torch.compile(model, **options), torch.nn.Identity()))

    like_the_uncompiled_model(Net(), with_compiled_part)


def around_the_wrapper(model, wrap, **options):
    if torch.__version__ < "2.5":
        raise Skip("stock runs the replicas on fake tensors here, in threads that race")
    return torch.compile(wrap(model), **options)


@scenarios.harmless()
def compiled_data_parallel_takes_a_second_derivative():
    model, x = Net(), torch.ones(REPLICAS, 4, requires_grad=True)
    with on_the_cpu() as wrap:
        parallel = around_the_wrapper(model, wrap, backend="aot_eager")
        (slope,) = torch.autograd.grad(parallel(x).sum(), x, create_graph=True)
        slope.square().sum().backward()
    expect(model.scale.grad.any(), "a gradient penalty did not reach the weights")


@scenarios.race("nothing said|Failed running call_module")
def compiled_data_parallel_names_the_order_that_compiles():
    with on_the_cpu() as wrap, warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        _say_that_replicas_are_eager.cache_clear()
        parallel = torch.compile(wrap(Net()), backend="eager")
        for _ in range(2):
            parallel(torch.ones(REPLICAS, 4))
    named = ["DataParallel(torch.compile(model))" in str(each.message) for each in said]
    expect(sum(named) == 1, "nothing said, once, that the replicas ran eagerly")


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
        parallel = order(model, wrap, backend=backend)
        for step in range(3):
            is_warm = step > 0
            features.clear()
            parallel(torch.ones(REPLICAS, 4))
            expect(len(features) == REPLICAS, "a replica's features were dropped")


@scenarios.harmless()
def hook_of_a_compiled_data_parallel_fills_a_list():
    _features_are_all_kept(around_the_wrapper)


@scenarios.race("Error in replica")
def hook_of_a_compiled_models_replicas_fills_a_list():
    _features_are_all_kept(ORDERS["inner"])
