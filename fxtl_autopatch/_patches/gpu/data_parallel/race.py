"""The race that `fxtl-autopatch check` runs for data_parallel."""

import copy
import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import nn

from fxtl_autopatch._races.harness import Counting, expect, scenario

REPLICAS = 3
close = functools.partial(torch.allclose, atol=1e-4)  # the replicas' gradients add up in any order
Wrap = Callable[[Any], Any]


def _in_place(model: Any, **options: Any) -> Any:
    model.compile(**options)
    return model


def _forward(model: Any, **options: Any) -> Any:
    model.forward = torch.compile(model.forward, **options)
    return model


# Each is given the model, what makes it data-parallel, and the options of torch.compile.
ORDERS: dict[str, Callable[..., Any]] = {
    "inner": lambda model, wrap, **options: wrap(torch.compile(model, **options)),
    "method": lambda model, wrap, **options: wrap(_in_place(model, **options)),
    "forward": lambda model, wrap, **options: wrap(_forward(model, **options)),
}


class Net(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.scale, self.layer = nn.Parameter(torch.rand(4)), nn.Linear(4, 4)

    def forward(self, x: Any) -> Any:
        return self.layer(x).tanh() * self.scale


@contextmanager
def on_the_cpu() -> Iterator[Wrap]:
    """Torch's own DataParallel, with each GPU played by the CPU. The replicas' weights are scaled
    by their numbers, so one that used another's would change the result."""

    def broadcast(tensors: Any, devices: Any, detach: bool) -> Any:
        return [[tensor * (number + 1) for tensor in tensors] for number in devices]

    def wrap(model: Any) -> Any:
        parallel = nn.DataParallel(model)
        parallel.device_ids, parallel.output_device = list(range(REPLICAS)), 0
        parallel.src_device_obj = torch.device("cpu")
        parallel.scatter = eagerly(lambda x, *_: (x[0].chunk(REPLICAS), [{}] * REPLICAS))
        parallel.gather = eagerly(lambda outputs, _: torch.cat(outputs))
        return parallel

    eagerly, no_gpu = torch.compiler.disable, mock.MagicMock(device=torch.device)
    no_gpu.set_grad_enabled, no_gpu.is_grad_enabled = torch.set_grad_enabled, torch.is_grad_enabled
    copying, running = (
        sys.modules[f"torch.nn.parallel.{n}"] for n in ("replicate", "parallel_apply")
    )
    with (
        mock.patch.object(copying, "_broadcast_coalesced_reshape", eagerly(broadcast)),
        mock.patch.object(running, "torch", no_gpu),
    ):
        yield wrap


def like_the_uncompiled_model(model: Any, compile_and_wrap: Callable[..., Any]) -> None:
    counting, twin, names = Counting(), copy.deepcopy(model), list(model.state_dict())
    with on_the_cpu() as wrap:
        compiled, plain = compile_and_wrap(model, wrap, backend=counting), wrap(twin)
        for step in range(3):
            x, made = torch.randn(2 * REPLICAS, 4), len(counting.graphs)
            counting.runs.clear()
            outputs = compiled(x), plain(x)
            torch.cat(outputs).square().sum().backward()
            expect(list(model.state_dict()) == names, "the model lost its weights")
            pairs = zip(model.parameters(), twin.parameters(), strict=True)
            right = all(close(ours.grad, theirs.grad) for ours, theirs in pairs)
            expect(right and close(*outputs), "a replica used another's weights")
            expect(len(counting.runs) == REPLICAS, "a replica ran eagerly")
            expect(not step or len(counting.graphs) == made, "a warm step compiled")


@scenario("data_parallel", "another's weights")
def replicas_of_a_model_compiled_in_place() -> None:
    like_the_uncompiled_model(Net(), ORDERS["method"])
