"""What the races in other libraries share."""

import importlib.util
from typing import Any

import torch

from fxtl_autopatch._races.harness import Skip


def library(name: str) -> Any:
    if torch.__version__ < "2.6" or importlib.util.find_spec(name.partition(".")[0]) is None:
        raise Skip(f"{name} is not installed, or needs a newer torch")
    return importlib.import_module(name)
