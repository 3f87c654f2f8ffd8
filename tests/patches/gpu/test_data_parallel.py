"""The races of data_parallel, its checks for harm and its known limits."""

import torch

from fxtl_autopatch._patches.gpu.data_parallel.race import ORDERS, Net, like_the_uncompiled_model
from patches.scenarios import Scenarios

scenarios = Scenarios("data_parallel")


def layers():
    return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh())


@scenarios.race("Error in replica")
def replicas_of_a_compiled_model():
    for make in (Net, layers):
        torch.compiler.reset()
        like_the_uncompiled_model(make(), ORDERS["inner"])


@scenarios.race("ran eagerly")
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
