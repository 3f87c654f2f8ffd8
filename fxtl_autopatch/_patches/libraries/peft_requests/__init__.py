"""A request to a shared PEFT model is answered by the adapter that another request asked for.

`adapter_names` are registered as hooks on the model's layers, and hooks run for every thread. Now
a hook acts only for a request that asked for those very names, and for its helpers. Another
thread's first request cannot be seen in advance, so that is done beside any living thread.
"""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from fxtl_autopatch._patches.libraries.peft_requests.traced import only_for
from fxtl_autopatch._rewrite.edits import surround, wrap_body
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state.blocks import Block, Switch
from fxtl_autopatch._state.company import others_may_compute
from fxtl_autopatch._state.namespaces import module_class

PATCH = Patch("a request being answered by another one's adapter", needs=())

# Dynamo, where it traces the request, is to see only peft's code.
_AS_A_REQUEST = """
_fxtl_block = None if _fxtl_in_dynamo() else _fxtl_begin()
try:
    BODY
finally:
    if _fxtl_block is not None:
        _fxtl_block.close()
"""
_OWN_HOOK = """
BODY
if _fxtl_block is not None:
    pre_forward = _fxtl_own_hook(_fxtl_block, pre_forward)
"""
_requests = Switch("")  # the text of the requests that this thread takes part in
# Dynamo reads a module's property as it traces, and guards on the value.
_HOME = module_class(ModuleType, {"requests": property(lambda _: _requests.get())})(__name__)


def _begin() -> Block | None:
    return _requests.open(for_helpers=True) if others_may_compute() else None


def _own_hook(block: Block, hook: Any) -> Callable[..., Any]:
    """A request is known by what it asks for, so that an equal one needs no new compile."""
    if (request := repr(hook.keywords)) not in block.shared:
        block.shared += request
    return partial(only_for, _HOME, request, hook)


def _own_hooks(model: str, target: Target) -> None:
    import torch

    target.edit(
        f"{model}._enable_peft_forward_hooks",
        surround("pre_forward = partial()", by=_OWN_HOOK),
        wrap_body(_AS_A_REQUEST),
        begin=_begin,
        own_hook=_own_hook,
        in_dynamo=torch.compiler.is_dynamo_compiling,
    )


PATCH.step("peft.tuners.lora.model")(partial(_own_hooks, "LoraModel"))
PATCH.step("peft.tuners.road.model")(partial(_own_hooks, "RoadModel"))
PATCH.step("peft.tuners.glora.model")(partial(_own_hooks, "GloraModel"))
