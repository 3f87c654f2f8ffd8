"""Overlapping calls of `torch.func.jvp` lose their tangents, for C++ has one level of forward-mode
AD in the whole process.

The first call to end closes the level under the others, whose tangents then come out as zeros. Now
the first call opens the level, and the last to end closes it.
"""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from fxtl_autopatch._rewrite.edits import require, surround
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state.company import others_may_compute
from fxtl_autopatch._state.shared_changes import shared_context

PATCH = Patch("overlapping jvp calls losing their tangents", needs=())

_ON_THE_SHARED_LEVEL = """
if torch.compiler.is_dynamo_compiling():
    BODY
else:
    with _fxtl_shared_level():
        BODY
"""


@contextmanager
def _level() -> Iterator[None]:
    """Counts as an outermost jvp, so that the real ones open no level."""
    transforms: Any = sys.modules["torch._functorch.eager_transforms"]
    with nullcontext() if transforms.JVP_NESTING else transforms.fwAD.dual_level():
        transforms.JVP_NESTING += 1
        try:
            yield
        finally:
            transforms.JVP_NESTING -= 1


def _shared_level() -> AbstractContextManager[None]:
    return shared_context(__name__, _level) if others_may_compute() else nullcontext()


@PATCH.step("torch._functorch.eager_transforms")
def apply(target: Target) -> None:
    target.edit(
        "_jvp_with_argnums",
        require("JVP_NESTING == 1"),
        surround("with jvp_increment_nesting() as level: ...", by=_ON_THE_SHARED_LEVEL),
        shared_level=_shared_level,
    )
