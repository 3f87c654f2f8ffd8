"""Inductor's and Triton's tuners, which pick a kernel's configuration at its first launch.

Inductor's unloads the kernels that lost, while another thread may be timing them. Now threads queue
at a tuner until it has chosen. Triton's keeps the arguments of a launch on itself, and another
thread's launch replaces or clears them. Now each thread has its own.
"""

import functools
from collections.abc import Callable
from typing import Any

from ..._rewrite.target import Target
from ..._state.slots import Tally
from ..._state.threads import current
from ..._torch.compile_locks import turn_at

_waits = Tally()


def _first_launch_alone(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        # The id tells a tuner from its pickled copy, which starts over.
        if vars(self).get("_fxtl_launched") == id(self) and len(self.launchers) == 1:
            return stock(self, *args, **kwargs)
        with turn_at(self, _waits):
            result = stock(self, *args, **kwargs)
        self._fxtl_launched = id(self)
        return result

    return run


def inductor(target: Target) -> None:
    target.has_feature("self.launchers", since=(2, 4))
    target.replace("CachingAutotuner.run", _first_launch_alone)
    target.count(_waits)


def _set_arguments(tuner: object, arguments: object) -> None:
    if arguments is None:
        current().pop((__name__, id(tuner)), None)
    else:
        current()[__name__, id(tuner)] = arguments


def triton(target: Target) -> None:
    target.has_feature("self.nargs", since=(2, 4))
    tuner = target.get("Autotuner")
    own = property(lambda self: current().get((__name__, id(self))), _set_arguments)
    target.change(lambda: setattr(tuner, "nargs", own), lambda: delattr(tuner, "nargs"))
    target.declare("triton.runtime.autotuner.Autotuner.nargs", "has a value for each thread")
