"""Two threads' first launches of one kernel crash. Inductor's and Triton's tuners pick a kernel's
configuration at that launch. A compile also times kernels by the clock of the current GPU, which
may be another thread's.

Inductor's unloads the kernels that lost, while another thread may be timing them. Now threads take
turns at a tuner until it has chosen, and a compile beside other threads uses its own graph's GPU.
Triton's tuner keeps a launch's arguments, and the copies from which
it restores them, on itself, where another thread's launch replaces them. Now each has its own.
"""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from fxtl_autopatch._rewrite.edits import require, taking, within, wrap_body
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state.company import others_may_compute
from fxtl_autopatch._state.locks import lock_of
from fxtl_autopatch._state.shared_changes import assignment
from fxtl_autopatch._state.threads import local

PATCH = Patch("two threads' first launch of a kernel crashing", needs=())

# The id tells a tuner from its pickled copy, which starts over.
_FIRST_LAUNCH_ALONE = f"""
if self._fxtl_launched == id(self) and len(self.launchers) == 1:
    BODY
else:
    with {taking("_fxtl_lock_of(self)")}:
        try:
            BODY
        finally:
            self._fxtl_launched = id(self)
"""


@PATCH.step("torch._inductor.runtime.triton_heuristics")
def inductor(target: Target) -> None:
    tuner = target.get("CachingAutotuner")
    target.change(lambda: setattr(tuner, "_fxtl_launched", None), lambda: None)
    edits = require("self.launchers"), wrap_body(_FIRST_LAUNCH_ALONE)
    target.edit("CachingAutotuner.run", *edits, lock_of=lock_of)


def _on_its_gpu(module: Any) -> AbstractContextManager[object]:
    """The graph is traced by now, so a bare `cuda` in it has become the current GPU's number."""
    torch = sys.modules["torch"]  # Triton's step must not import it
    if not (torch.cuda.is_initialized() and others_may_compute()):
        return nullcontext()
    graphs = [inner.graph for inner in module.modules() if isinstance(inner, torch.fx.GraphModule)]
    values = (node.meta.get("val") for graph in graphs for node in graph.nodes)
    gpus = {v.device.index for v in values if isinstance(v, torch.Tensor) and v.is_cuda}
    if len(gpus) != 1 or (gpu := gpus.pop()) not in range(torch.cuda.device_count()):
        return nullcontext()
    return torch.cuda.device(gpu)  # type: ignore[no-any-return]


@PATCH.step("torch._inductor.compile_fx")
def benchmarks(target: Target) -> None:
    """The first pads matmuls if that proves quicker, and the second chooses among kernels."""
    for name in ("_recursive_joint_graph_passes", "fx_codegen_and_compile"):
        target.edit(name, within("_fxtl_on_its_gpu(gm)"), on_its_gpu=_on_its_gpu)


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
        target.change(*assignment(target.get("Autotuner"), name, _own(name, when_idle)))
        target.declare(f"{target.module.__name__}.Autotuner.{name}", "has a value for each thread")
