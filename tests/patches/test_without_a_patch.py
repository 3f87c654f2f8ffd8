"""Races that no patch cures. docs/limits.md lists each."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fxtl_autopatch._races.harness import (
    Gate,
    crossed,
    during,
    expect,
    need,
    same,
)
from fxtl_autopatch._races.ranks import module
from fxtl_autopatch._races.work import X, inside, warm
from patches.scenarios import Scenarios

scenarios = Scenarios(None)


@scenarios.limit("compiled again")
def warm_call_during_default_device() -> None:
    @contextmanager
    def default_device() -> Iterator[None]:
        torch.set_default_device("meta")
        yield
        torch.set_default_device(None)

    gate = Gate()
    during(gate, inside(default_device)(gate), warm())


@scenarios.limit("cannot be nested|allow_mutation_on_saved_tensors")
def overlapping_allow_mutation_blocks():
    allowing = inside(torch.autograd.graph.allow_mutation_on_saved_tensors)
    crossed(allowing, allowing)


@scenarios.limit("already set by previous")
def overlapping_loads_with_a_process_group():
    from torch.distributed._shard.api import load_with_process_group

    loading = inside(lambda: load_with_process_group(object()))
    crossed(loading, loading)


@scenarios.limit("stayed off")
def overlapping_opt_einsum_flags():
    from torch.backends import opt_einsum as flags

    flags.m.enabled = True  # as it is where opt_einsum is installed
    flags.m.is_available = lambda: True
    switched_off = inside(lambda: flags.flags(enabled=False))
    crossed(switched_off, switched_off)
    expect(flags.m.enabled, "opt_einsum stayed off")


@scenarios.limit("another thread's compiler|FX to symbolically")
def backward_beside_compiled_autograd():
    autograd, gate, graphs = torch._dynamo.compiled_autograd, Gate(), []
    enable = getattr(autograd, "_enable", None) or autograd.enable
    x = X.clone().requires_grad_()
    compiling = inside(lambda: enable(lambda graph: graphs.append(graph) or graph))
    during(gate, compiling(gate), lambda: x.sin().sum().backward())
    expect(same(x.grad, X.cos()), "the gradient is wrong")
    expect(not graphs, "a backward went through another thread's compiler")


@scenarios.limit("guaranteed_datapipes_determinism")
def datapipe_beside_guaranteed_determinism():
    from torch.utils.data import IterDataPipe, guaranteed_datapipes_determinism, non_deterministic

    gate, pipe = Gate(), non_deterministic(type("Pipe", (IterDataPipe,), {}))
    during(gate, inside(guaranteed_datapipes_determinism)(gate), pipe)


@scenarios.limit("KeyError")
def overlapping_loss_parallel_blocks() -> None:
    block = need(module("torch.distributed.tensor.parallel"), "loss_parallel")
    crossed(inside(block), inside(block))
