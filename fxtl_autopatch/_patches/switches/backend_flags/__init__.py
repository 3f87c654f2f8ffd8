"""Blocks of `cudnn.flags()` and its kin that overlap restore each other's choice, and leave it in
place for good.

The switches of cuDNN, oneDNN, NNPACK and `fp32_precision` are process-wide in C++. Now the newest
block holds for all threads, and the last to end restores. `_kernel_choices/choices.py` has the
mechanism.
"""

import sys
from functools import partial

from fxtl_autopatch._kernel_choices import choices
from fxtl_autopatch._kernel_choices.steps import THROUGH_BINDINGS, as_a_choice
from fxtl_autopatch._rewrite.edits import substitute
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target

PATCH = Patch("overlapping cudnn.flags() and its kin sticking", needs=())

_WITH_PRECISION = ("", ".cudnn", ".cudnn.rnn", ".mkldnn")


@PATCH.step("torch.backends.cudnn", "torch.backends.mkldnn", "torch.backends.nnpack")
def flags(target: Target) -> None:
    as_a_choice(target, "flags")
    setters = [name for name in target.function("set_flags").__code__.co_names if "_set_" in name]
    setters = setters or ["_set_enabled"]  # with none, the edit says that one is missing
    edits = [substitute(*(f"torch._C.{name}()" for name in setters), by="HERE()")]
    for name in setters:
        noting = f"_fxtl_partial(_fxtl_noted_write, {name!r})"
        edits.append(substitute(f"torch._C.{name}", by=noting))
    target.edit("set_flags", *edits, partial=partial, noted_write=choices.noted_write)


@PATCH.step("torch.backends")
def assignments(target: Target) -> None:
    """For `torch.backends.cudnn.deterministic = True` and the like, beside another's block."""
    stored = substitute("self.setter", "setter", by="_fxtl_bindings.instead_of(HERE)")
    target.edit("ContextProp.__set__", stored, bindings=choices.BINDINGS)
    if target.has_feature("_FP32Precision", since=(2, 9)):
        as_a_choice(target, "flags")
        modules = (sys.modules.get(f"torch.backends{part}") for part in _WITH_PRECISION)
        switches = (vars(type(module)).get("fp32_precision") for module in modules)
        target.include(getattr(switch, "setter", None) for switch in switches)
        target.edit_naming("_set_fp32_precision_setter", THROUGH_BINDINGS)
    if target.has("_set_fp32_precision_state"):
        target.edit("_set_fp32_precision_state", stored)
