"""Two threads' first launches of one kernel crash. Inductor's and Triton's tuners pick a kernel's
configuration at that launch.

Inductor's unloads the kernels that lost, while another thread may be timing them. Now threads take
turns at a tuner until it has chosen. Triton's keeps a launch's arguments, and the copies from which
it restores them, on itself, where another thread's launch replaces them. Now each has its own.
"""

from collections.abc import Callable
from typing import Any

from fxtl_autopatch._rewrite.edits import holding, require, wrap_body
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state.locks import lock_of
from fxtl_autopatch._state.slots import RaceCount
from fxtl_autopatch._state.threads import local
from fxtl_autopatch._steps.patch import Patch

PATCH = Patch("two threads' first launch of a kernel crashing", needs=())

# The id tells a tuner from its pickled copy, which starts over.
_FIRST_LAUNCH_ALONE = f"""
if self._fxtl_launched == id(self) and len(self.launchers) == 1:
    BODY
else:
    with {holding("_fxtl_lock_of(self, _fxtl_waits)")}:
        try:
            BODY
        finally:
            self._fxtl_launched = id(self)
"""


@PATCH.step("torch._inductor.runtime.triton_heuristics")
def inductor(target: Target) -> None:
    tuner, waits = target.get("CachingAutotuner"), RaceCount()
    target.change(lambda: setattr(tuner, "_fxtl_launched", None), lambda: None)
    edits = require("self.launchers"), wrap_body(_FIRST_LAUNCH_ALONE)
    target.edit("CachingAutotuner.run", *edits, lock_of=lock_of, waits=waits)
    target.count(waits)


def _own(name: str, when_idle: Callable[[], Any]) -> property:
    idle = when_idle()

    def read(tuner: object) -> Any:
        return local.values.get((name, id(tuner)), when_idle())

    def write(tuner: object, value: Any) -> None:
        if value == idle:
            local.values.pop((name, id(tuner)), None)
        else:
            local.values[name, id(tuner)] = value

    return property(read, write)


@PATCH.step("triton.runtime.autotuner")
def triton(target: Target) -> None:
    for name, when_idle in (("nargs", type(None)), ("restore_copies", dict)):
        target.has_feature(f"self.{name}", since=(2, 4))
        target.add(f"Autotuner.{name}", _own(name, when_idle), "has a value for each thread")
