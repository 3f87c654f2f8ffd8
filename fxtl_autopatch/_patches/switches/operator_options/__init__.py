"""Eager calls of flex_attention, cond and their kin in threads change the compiler's options, which
each assigns and restores.

Overlapping calls leave them set: the recompile limit is gone for good. Now each call's options hold
for its own thread alone.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from fxtl_autopatch._compiler.config_options import is_per_context, switches
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target

PATCH = Patch(
    "eager flex_attention lifting the recompile limit", needs=("autograd_threads", "config_patch")
)


def _in_blocks(target: Target, function: str) -> None:
    target.unless_fixed(is_per_context())
    # Of the names in its code, those that are options are the ones that it assigns.
    names = target.function(function).__code__.co_names

    def generator(stock: Any, *args: Any, **kwargs: Any) -> Iterator[object]:
        from torch._dynamo import config

        with ExitStack() as stack:
            for switch in switches(config, names):
                stack.enter_context(switch.open())
            yield stack.enter_context(stock(*args, **kwargs))

    target.wrap_context(function, generator)


@PATCH.step("torch._higher_order_ops.utils")
def environment(target: Target) -> None:
    _in_blocks(target, "_set_compilation_env")


@PATCH.step("torch._dynamo.utils")
def limits(target: Target) -> None:
    _in_blocks(target, "disable_cache_limit")
