"""A GraphModule that is built during another thread's compile is never compiled.

A compile changes how every GraphModule is built: it makes them lazy, and it marks their code as
never to be compiled. A module that another thread happens to trace or load meanwhile then runs
eagerly under torch.compile, for good. Now a compile affects only the GraphModules that its own
thread builds.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from fxtl_autopatch._compiler.compile_lock import DYNAMO
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state.slots import Slot

PATCH = Patch("GraphModules built during a compile staying eager")


@PATCH.step("torch.fx._lazy_graph_module")
def laziness(target: Target) -> None:
    names = ("_use_lazy_graph_module_flag", "_force_skip_lazy_graph_module_flag")
    target.isolate({name: Slot(False) for name in names})


@PATCH.step("torch._dynamo.convert_frame")
def skipping(target: Target) -> None:
    plain = target.get("original_forward_from_src")
    target.get("compile_lock._is_owned")

    def only_while_compiling(marking: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(marking)
        def forward_from_src(*args: Any, **kwargs: Any) -> Any:
            return (marking if _compiling() else plain)(*args, **kwargs)

        return forward_from_src

    target.replace("fx_forward_from_src_skip_result", only_while_compiling)


def _compiling() -> bool:
    """Strict export compiles without the lock, but in a tracing context."""
    return DYNAMO.is_mine() or torch._guards.TracingContext.try_get() is not None
