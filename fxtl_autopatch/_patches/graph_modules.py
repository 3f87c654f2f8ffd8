"""Two changes that a compile makes to how every GraphModule is built.

It makes them lazy, and it marks their code as never to be compiled. A module that another thread
happens to trace or load meanwhile then runs eagerly under torch.compile, for good.
"""

import functools
from collections.abc import Callable
from typing import Any

from .._target import Target
from .._threads import Slot, only_thread


def laziness(target: Target) -> None:
    names = ("_use_lazy_graph_module_flag", "_force_skip_lazy_graph_module_flag")
    target.isolate({name: Slot(False) for name in names})


def skipping(target: Target) -> None:
    plain = target.get("original_forward_from_src")
    target.get("compile_lock._is_owned")

    def only_while_compiling(marking: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(marking)
        def forward_from_src(*args: Any, **kwargs: Any) -> Any:
            compiling = target.module.compile_lock._is_owned() or only_thread()
            return (marking if compiling else plain)(*args, **kwargs)

        return forward_from_src

    target.replace("fx_forward_from_src_skip_result", only_while_compiling)
