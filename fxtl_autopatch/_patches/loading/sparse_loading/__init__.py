"""`torch.load` judges a file by another thread's sparse tensors, which it keeps in one list until
it has read a whole file.

Another thread's load checks and clears that list: a damaged file is accepted, a sound one refused.
Now each thread has its own list of tensors to check.
"""

from collections.abc import Iterator
from typing import Any

from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state.slots import MutableSlot

PATCH = Patch("torch.load checking another load's sparse tensors", needs=())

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


@PATCH.step("torch._utils")
def apply(target: Target) -> None:
    target.unless_fixed(f"_get{_NAME}")
    target.replace(_NAME, lambda _: _OwnList())


@PATCH.step("torch._weights_only_unpickler")
def follow_alias(target: Target) -> None:
    target.only_if_imports(_NAME)
    target.replace(_NAME, lambda _: _OwnList())
