"""Loading models with transformers, diffusers, accelerate and peft.

A load changes the default dtype, which is process-wide in C++, so loads queue. It also swaps
functions of torch's and of its own classes for ones that skip work or build on the meta device.
Now only the thread that swapped a function reaches the replacement.
"""

import builtins
from types import ModuleType
from typing import Any

from ..._errors import NotNeeded
from ..._rewrite.edits import locked, substitute
from ..._rewrite.target import Target
from ..._state.locks import Lock
from ..._state.namespaces import view_of
from ..._state.slots import Slot
from ..._state.threads import Local

_loads = Lock()
_peft_marks = Local()

_OWN_VIEW = substitute(
    *("nn.Module", "PreTrainedModel", "torch", "setattr", "getattr"), by="_fxtl_own(HERE)"
)


def _own(value: Any) -> Any:
    """What takes the place of a module, a class, setattr or getattr in the code that swaps."""
    if value is builtins.setattr or value is builtins.getattr:
        return lambda owner, *rest: value(_own(owner), *rest)
    return view_of(value) if isinstance(value, ModuleType | type) else value


def _swapping(target: Target, *functions: str) -> None:
    for function in functions:
        target.edit(function, _OWN_VIEW, own=_own)
    when = "are dispatching functions while a thread has swapped them"
    target.declare(
        f"{target.module.__name__}: the functions that {', '.join(functions)} swap", when
    )


def _queueing(target: Target, *methods: str) -> None:
    for method in methods:
        target.edit(method, locked("_fxtl_loads"), loads=_loads)


def _defines(target: Target, function: str) -> bool:
    return bool(target.source.mentions(f"def {function}"))


def transformers_models(target: Target) -> None:
    _queueing(target, "PreTrainedModel.from_pretrained", "PreTrainedModel._from_config")
    if _defines(target, "no_init_weights"):  # later in transformers.initialization
        _swapping(target, "no_init_weights")
        target.isolate({"_init_weights": Slot(True)})
    if _defines(target, "restore_default_dtype"):  # a decorator, which reads the dtype first
        target.edit("restore_default_dtype", locked("_fxtl_loads", of="_wrapper"))
    target.count(_loads)


def transformers_initialization(target: Target) -> None:
    newer = ("no_tie_weights", "guard_torch_init_functions", "meta_device_safe_creation_ops")
    _swapping(target, "no_init_weights", *(f for f in newer if _defines(target, f)))


def transformers_copy(target: Target) -> None:
    if not _defines(target, "init_on_device"):
        raise NotNeeded("transformers has no init_on_device of its own")
    accelerate(target)


def accelerate(target: Target) -> None:
    _swapping(target, "init_on_device")


def peft(target: Target) -> None:
    _swapping(target, "_init_on_device")
    for function in ("_init_on_device", "_skip_init_on_device"):  # a mark is kept on the first
        target.edit(function, substitute("_init_on_device", by="_fxtl_marks"), marks=_peft_marks)


def diffusers_models(target: Target) -> None:
    _queueing(target, "ModelMixin.from_pretrained")
    _swapping(target, "no_init_weights")
