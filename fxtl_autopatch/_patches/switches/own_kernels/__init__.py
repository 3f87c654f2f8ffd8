"""A checkpoint's recompute or a compile gets the kernel that another thread has chosen, and so a
wrong gradient or the wrong graph.

Now a recompute and a compile use the kernels that their own thread has chosen.
"""

from contextlib import AbstractContextManager, nullcontext

from fxtl_autopatch._kernel_choices import choices
from fxtl_autopatch._rewrite.edits import surround, within
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state.company import others_may_compute

PATCH = Patch("a recompute or compile using another thread's kernels", needs=("autograd_threads",))


def _in_checkpoint() -> AbstractContextManager[None]:
    return choices.own_kernels() if choices.any_block_is_open() else nullcontext()


def _in_compile() -> AbstractContextManager[None]:
    return choices.own_kernels() if others_may_compute() else nullcontext()


@PATCH.step("torch.utils.checkpoint")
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


@PATCH.step("torch._dynamo.convert_frame")
def frames(target: Target) -> None:
    edit = within("_fxtl_own_kernels()")
    target.edit("ConvertFrameAssert.__call__", edit, own_kernels=_in_compile)


@PATCH.step("torch._functorch.aot_autograd")
def graphs(target: Target) -> None:
    """A block may have opened since Dynamo began, and it is here that the kernel is fixed."""
    target.edit("aot_module_simplified", within("_fxtl_own_kernels()"), own_kernels=_in_compile)
