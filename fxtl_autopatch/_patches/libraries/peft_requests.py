"""A request that passes `adapter_names` to a PEFT model registers them as hooks on its layers.

Another request that runs meanwhile is then answered by the wrong adapter. Now the hooks act only
for the request that registered them, and for its helpers.
"""

from functools import partial

from ..._rewrite.edits import surround, wrap_body
from ..._rewrite.target import Target
from ..._state.hooks import OwnWork, inside

# Dynamo, where it traces the request, is to see only peft's code.
_AS_OWN_WORK = """
_fxtl_work = None if _fxtl_in_dynamo() else _fxtl_OwnWork()
try:
    BODY
finally:
    if _fxtl_work is not None:
        _fxtl_work.__exit__()
"""
_OWN_HOOK = """
BODY
if _fxtl_work is not None:
    pre_forward = _fxtl_work.only_here(pre_forward)
"""


def _own_hooks(model: str, target: Target) -> None:
    import torch

    target.edit(
        f"{model}._enable_peft_forward_hooks",
        surround("pre_forward = ...", by=_OWN_HOOK),
        wrap_body(_AS_OWN_WORK),
        OwnWork=OwnWork,
        in_dynamo=torch.compiler.is_dynamo_compiling,
    )
    target.count(inside)


lora = partial(_own_hooks, "LoraModel")
road = partial(_own_hooks, "RoadModel")
glora = partial(_own_hooks, "GloraModel")
