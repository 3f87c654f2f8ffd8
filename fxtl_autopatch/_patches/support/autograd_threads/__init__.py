"""Without this, a backward pass on a GPU would lose the state of the thread that called it.

On a GPU, backward runs in the engine's own threads. On stock PyTorch they see the globals of a
surrounding make_fx, config.patch or set_stance; once those are thread-local, they would not. Now
each of autograd's threads works with a copy of the values that its caller had when it called
backward.
"""

from contextvars import Context
from functools import partial
from typing import Any

import torch

from fxtl_autopatch._patches.support.autograd_threads._backward_calls import (
    BackwardCall,
    values_of_task,
)
from fxtl_autopatch._rewrite.edits import require, substitute, wrap_body
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state.threads import helper_lookups

PATCH = Patch("a GPU backward losing sight of its caller's state", needs=())

_AS_A_CALL = """
_fxtl_call = _fxtl_BackwardCall(t_outputs)
try:
    BODY
finally:
    _fxtl_call.end()
"""


class _ImperativeEngine(torch._C._ImperativeEngine):  # type: ignore[misc]
    """For those who call the engine directly, as pipeline schedules do."""

    __slots__ = ()

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        call = BackwardCall(args[0] if args else kwargs.get("tensors", ()))
        try:
            return super().run_backward(*args, **kwargs)
        finally:
            call.end()


class _Context:
    """The caller's context variables, in which torch runs a compiled backward. A Context can be
    entered by one thread at a time, and two devices' threads run at once."""

    def __init__(self, context: Context) -> None:
        self.copy = context.copy

    def run(self, *args: Any, **kwargs: Any) -> Any:
        return self.copy().run(*args, **kwargs)


@PATCH.step("torch.autograd")
def apply(target: Target) -> None:
    stock, engine = target.get("Variable._execution_engine"), _ImperativeEngine()
    target.replace("Variable._execution_engine", lambda _: engine)
    if target.has_feature("_engine_run_backward", since=(2, 4)):
        # A warning from C++ is filed under the innermost Python frame, which must stay torch's.
        past_ours = "_fxtl_stock if HERE is _fxtl_engine else HERE"
        graph = target.other("torch.autograd.graph")
        # From 2.14 on, torch makes the copies itself.
        shares_context = graph.has_feature("copy_context", (2, 12)) and target.version < (2, 14)
        copying = substitute("contextvars.copy_context()", by="_fxtl_Context(HERE)")
        graph.edit(
            "_engine_run_backward",
            *[copying] * shares_context,
            substitute("Variable._execution_engine", by=past_ours),
            require("t_outputs"),
            wrap_body(_AS_A_CALL),
            BackwardCall=BackwardCall,
            Context=_Context,
            stock=stock,
            engine=engine,
        )
    target.change(
        partial(helper_lookups.append, values_of_task),
        partial(helper_lookups.remove, values_of_task),
    )
