"""`sdpa_kernel`, the `flags()` of torch.backends, and export, which turns oneDNN and cuDNN off.

Their switches are process-wide in C++. Overlapping blocks restore each other's choice and leave it
in place for good, and a checkpoint's recompute or a compile gets another thread's kernel. These
steps connect torch to `_torch/kernel_choices.py`, which mends both.
"""

import sys
from contextlib import AbstractContextManager, nullcontext
from functools import partial

from ..._rewrite.edits import substitute, surround, within
from ..._rewrite.target import Target
from ..._state.company import others_may_compute
from ..._torch import kernel_choices

_WITH_PRECISION = ("", ".cudnn", ".cudnn.rnn", ".mkldnn")
_THROUGH_BINDINGS = substitute("torch._C", "torch.backends.cuda", by="_fxtl_bindings")


def _as_a_choice(target: Target, generator: str, *, by_user: bool = True) -> None:
    target.edit(
        generator,
        surround("yield", by="with _fxtl_choice.body(): BODY"),
        within(f"_fxtl_choosing(by_user={by_user}) as _fxtl_choice"),
        choosing=kernel_choices.choosing,
        bindings=kernel_choices.BINDINGS,
    )
    target.count(kernel_choices.overlaps)


def attention(target: Target) -> None:
    _as_a_choice(target, "sdpa_kernel")
    if target.has_feature("_cur_sdpa_kernel_backends", since=(2, 6)):
        for function in ("_cur_sdpa_kernel_backends", "_sdpa_kernel"):
            target.edit(function, _THROUGH_BINDINGS)
    else:
        setters = [f"enable_{name}_sdp" for name in ("cudnn", "flash", "mem_efficient", "math")]
        edits = [substitute(setter, by=f"_fxtl_bindings.{setter}") for setter in setters]
        target.edit("sdpa_kernel", *edits)


def flags(target: Target) -> None:
    _as_a_choice(target, "flags")
    setters = [name for name in target.function("set_flags").__code__.co_names if "_set_" in name]
    edits = []
    for name in setters or ["_set_enabled"]:  # with none, the edit says that one is missing
        noting = f"_fxtl_partial(_fxtl_noted_write, {name!r})"
        edits += [
            substitute(f"torch._C.{name}()", by="HERE()"),
            substitute(f"torch._C.{name}", by=noting),
        ]
    target.edit("set_flags", *edits, partial=partial, noted_write=kernel_choices.noted_write)


def assignments(target: Target) -> None:
    """For `torch.backends.cudnn.deterministic = True` and the like, beside another's block."""
    stored = substitute("self.setter", "setter", by="_fxtl_bindings.instead_of(HERE)")
    target.edit("ContextProp.__set__", stored, bindings=kernel_choices.BINDINGS)
    if target.has_feature("_FP32Precision", since=(2, 9)):
        _as_a_choice(target, "flags")
        modules = (sys.modules.get(f"torch.backends{part}") for part in _WITH_PRECISION)
        switches = (vars(type(module)).get("fp32_precision") for module in modules)
        target.include(getattr(switch, "setter", None) for switch in switches)
        target.edit_naming("_set_fp32_precision_setter", _THROUGH_BINDINGS)
    if target.has("_set_fp32_precision_state"):
        target.edit("_set_fp32_precision_state", stored)


def export(target: Target) -> None:
    _as_a_choice(target, "_ignore_backend_decomps", by_user=False)


def _in_checkpoint() -> AbstractContextManager[None]:
    return kernel_choices.own_kernels() if kernel_choices.any_block_is_open() else nullcontext()


def _in_compile() -> AbstractContextManager[None]:
    return kernel_choices.own_kernels() if others_may_compute() else nullcontext()


def checkpoints(target: Target) -> None:
    """Two kernels save different tensors, so a forward and its recompute must have the same."""
    own = "with _fxtl_own_kernels(): BODY"
    target.provide(own_kernels=_in_checkpoint)
    target.edit("CheckpointFunction.forward", surround("with torch.no_grad(): ...", by=own))
    target.edit("CheckpointFunction.backward", surround("outputs = ctx.run_function()", by=own))
    entry = "_checkpoint_impl" if target.has("_checkpoint_impl") else "checkpoint"
    target.edit(entry, surround("ret = function()", by=own))
    name = "_checkpoint_without_reentrant_generator"
    target.edit(
        f"{name}_impl" if target.has(f"{name}_impl") else name,
        within("_fxtl_own_kernels()", of="recompute_fn"),
    )


def frames(target: Target) -> None:
    edit = within("_fxtl_own_kernels()")
    target.edit("ConvertFrameAssert.__call__", edit, own_kernels=_in_compile)


def graphs(target: Target) -> None:
    """A block may have opened since Dynamo began, and it is here that the kernel is fixed."""
    target.edit("aot_module_simplified", within("_fxtl_own_kernels()"), own_kernels=_in_compile)
