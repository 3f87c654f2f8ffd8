"""The list of sparse tensors that torch.load checks once it has read a whole file.

Shared, another thread's load checks and clears it: a damaged file is accepted, a sound one refused.
"""

from collections.abc import Iterator
from typing import Any

from ..._rewrite.target import Target
from ..._state.slots import MutableSlot

_NAME = "_sparse_tensors_to_validate"
_own = MutableSlot(list, for_helper=None)


class _OwnList:
    """Stands for the calling thread's list."""

    def __getattr__(self, name: str) -> Any:
        return getattr(_own.get(), name)

    def __iter__(self) -> Iterator[Any]:
        yield from _own.get()

    def __len__(self) -> int:
        return len(_own.get())


def apply(target: Target) -> None:
    target.unless_fixed(f"_get{_NAME}")
    target.replace(_NAME, lambda _: _OwnList())


def follow_alias(target: Target) -> None:
    target.only_if_imports(_NAME)
    target.replace(_NAME, lambda _: _OwnList())
