"""Loads with transformers, diffusers, accelerate and peft that overlap mix dtypes, untie weights,
and leave meta tensors, in other threads' new layers too.

A load swaps functions of torch's and of its own classes for ones that skip work or build on the
meta device. Now a load's replacements and its dtype reach only the loading thread and its helpers.
The patch default_dtype does that for the dtype, which Lightning's true precisions set too. So loads
do not wait for each other.
"""

import builtins
from functools import partial
from types import ModuleType
from typing import Any

from fxtl_autopatch._errors import NotNeeded
from fxtl_autopatch._patches.libraries._lightning import in_fabric, in_trainer
from fxtl_autopatch._rewrite.edits import locked, prologue, substitute
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state.locks import Lock
from fxtl_autopatch._state.namespaces import attributes_of, original
from fxtl_autopatch._state.slots import Slot
from fxtl_autopatch._state.threads import Local

PATCH = Patch("overlapping loads mixing dtypes and untying weights", needs=("default_dtype",))

_DTYPE_SCOPES = ("transformers", "diffusers", "lightning", "lightning_fabric", "pytorch_lightning")
_FABRIC_PRECISIONS = ("half", "double", "fsdp", "bitsandbytes", "transformer_engine")
_class_swaps = Lock()
_peft_marks = Local()
_THROUGH_PROXIES = substitute(
    *("nn.Module", "PreTrainedModel", "torch", "setattr", "getattr"), by="_fxtl_own(HERE)"
)


def _own(value: Any) -> Any:
    """What takes the place of a module, a class, setattr or getattr in the code that swaps."""
    if value is builtins.setattr or value is builtins.getattr:
        return lambda owner, *rest: value(_own(owner), *rest)
    return attributes_of(value) if isinstance(value, ModuleType | type) else value


def _swapping(target: Target, *functions: str) -> None:
    for function in functions:
        target.edit(function, _THROUGH_PROXIES, own=_own)
    when = "are dispatching functions while a thread has swapped them"
    target.declare(
        f"{target.module.__name__}: the functions that {', '.join(functions)} swap", when
    )


def _real_initialisers(target: Target) -> None:
    """A library that is imported during another thread's load finds dispatchers in nn.init."""
    if type(table := target.get("TORCH_INIT_FUNCTIONS")) is dict:
        real = {name: original(function) for name, function in table.items()}
        target.change(partial(table.update, real), partial(table.update, table.copy()))


def _defines(target: Target, function: str) -> bool:
    return bool(target.source.mentions(f"def {function}"))


@PATCH.step("torch")
def dtype_scopes(target: Target) -> None:
    from fxtl_autopatch._patches.switches.default_dtype import LIBRARIES

    target.change(partial(LIBRARIES.update, _DTYPE_SCOPES), LIBRARIES.clear)


_STEP_BEGINS = """
if not torch.compiler.is_dynamo_compiling() and "mixed" not in self.precision:
    _fxtl_step_begins()
"""


@PATCH.step(
    *(m for kind in ("half", "double", "fsdp") for m in in_trainer(f"plugins.precision.{kind}")),
    *(m for kind in _FABRIC_PRECISIONS for m in in_fabric(f"plugins.precision.{kind}")),
)
def lightning_steps(target: Target) -> None:
    """These plugins set a default dtype around each step, unless they use autocast."""
    from fxtl_autopatch._patches.switches.default_dtype import step_begins

    for name, kind in list(vars(target.module).items()):
        is_defined_here = isinstance(kind, type) and kind.__module__ == target.module.__name__
        if is_defined_here and name == kind.__name__ and "forward_context" in vars(kind):
            target.edit(f"{name}.forward_context", prologue(_STEP_BEGINS), step_begins=step_begins)


@PATCH.step("transformers.modeling_utils")
def transformers_models(target: Target) -> None:
    flags = {"_is_quantized": False, "_is_ds_init_called": False, "_init_weights": True}
    target.isolate({name: Slot(value) for name, value in flags.items() if target.has(name)})
    if _defines(target, "no_init_weights"):  # later in transformers.initialization
        _swapping(target, "no_init_weights")
        _real_initialisers(target)


@PATCH.step("transformers.integrations.hub_kernels")
def transformers_kernels(target: Target) -> None:
    """One load's permission to run kernels from any repository must not reach another load."""
    if not target.has("ALLOW_ALL_KERNELS"):
        raise NotNeeded("transformers has no switch for untrusted kernels")
    target.isolate({"ALLOW_ALL_KERNELS": Slot(False)})


@PATCH.step("transformers.monkey_patching")
def transformers_classes(target: Target) -> None:
    """A load that replaces some of the library's classes waits for another that does."""
    lock = "_fxtl_turns if mapping or (mapping is None and get_patch_mapping()) else _fxtl_Lock()"
    target.edit("apply_patches", locked(lock), turns=_class_swaps, Lock=Lock)


@PATCH.step("transformers.initialization")
def transformers_initialization(target: Target) -> None:
    newer = ("no_tie_weights", "guard_torch_init_functions", "meta_device_safe_creation_ops")
    _swapping(target, "no_init_weights", *(f for f in newer if _defines(target, f)))
    _real_initialisers(target)


@PATCH.step("transformers.integrations.accelerate")
def transformers_copy(target: Target) -> None:
    if not _defines(target, "init_on_device"):
        raise NotNeeded("transformers has no init_on_device of its own")
    accelerate(target)


@PATCH.step("accelerate.big_modeling")
def accelerate(target: Target) -> None:
    _swapping(target, "init_on_device")


@PATCH.step("peft.utils.integrations")
def peft(target: Target) -> None:
    _swapping(target, "_init_on_device")
    for function in ("_init_on_device", "_skip_init_on_device"):  # a mark is kept on the first
        target.edit(function, substitute("_init_on_device", by="_fxtl_marks"), marks=_peft_marks)


@PATCH.step("diffusers.models.modeling_utils")
def diffusers_models(target: Target) -> None:
    _swapping(target, "no_init_weights")
    _real_initialisers(target)
