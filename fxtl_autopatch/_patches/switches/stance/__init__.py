"""One thread's `with torch.compiler.set_stance(...)` applies to all threads.

So one thread's "force_eager" or `skip_guard_eval_unsafe` makes the others run eagerly or return
stale results. Now a stance that is set by `with` or by a decorator holds only for that thread and
its helpers. As a plain call it stays process-wide.
"""

from fxtl_autopatch._context_managers.calls_or_blocks import make_call_or_block
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state.blocks import Switch

PATCH = Patch("`with set_stance()` applying to every thread")

_switch = Switch()


@PATCH.step("torch._dynamo.eval_frame")
def apply(target: Target) -> None:
    target.only_with("DynamoStance", since=(2, 6))
    readers = ("_callback_from_stance", "_is_skip_guard_eval_unsafe_stance")
    target.isolate({"_stance": _switch}, quick_in=readers)


@PATCH.step("torch._dynamo.decorators")
def blocks(target: Target) -> None:
    target.only_with("set_stance", since=(2, 6))
    make_call_or_block(target, "set_stance", lambda: _switch)
