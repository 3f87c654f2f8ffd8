"""Turns a context manager that chooses kernels into a Choice of `_kernel_choices/choices.py`."""

from .._rewrite.edits import substitute, surround, within
from .._rewrite.target import Target
from . import choices

THROUGH_BINDINGS = substitute("torch._C", "torch.backends.cuda", by="_fxtl_bindings")


def as_a_choice(target: Target, generator: str, *, by_user: bool = True) -> None:
    target.edit(
        generator,
        surround("yield", by="with _fxtl_choice.body(): BODY"),
        within(f"_fxtl_choosing(by_user={by_user}) as _fxtl_choice"),
        choosing=choices.choosing,
        bindings=choices.BINDINGS,
    )
