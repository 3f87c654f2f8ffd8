"""For scenarios that need autograd's device threads."""

import importlib
from functools import wraps

import torch

from fxtl_autopatch._races.harness import Skip


def on_devices(function):
    """The scenario is handed the stand-in, which only its own process may load."""

    @wraps(function)
    def run():
        if torch.__version__ < "2.6":
            raise Skip("the stand-in device needs torch 2.6")
        return function(importlib.import_module("stand_in"))

    return run
