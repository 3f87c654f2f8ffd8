"""What the races in torch.distributed share."""

import importlib
from typing import Any

import torch

from fxtl_autopatch._races.harness import Skip


def module(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        raise Skip(f"this torch has no {name}") from None


def first_of_two_ranks() -> Any:
    """Sets up a process group whose collectives do nothing, and returns torch.distributed."""
    distributed = torch.distributed
    if not distributed.is_available():
        raise Skip("this torch has no torch.distributed")
    from torch.testing._internal.distributed.fake_pg import FakeStore

    distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    return distributed
