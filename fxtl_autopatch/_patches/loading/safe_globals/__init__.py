"""`torch.load` refuses a class inside `with torch.serialization.safe_globals(...)`, if two threads
have such blocks.

The end of one block takes its classes from another block that is still open. Now each block keeps
its own classes. They are a permission, and a long-lived loader thread is nobody's helper, so every
thread may load what any open block allows, as on stock.
"""

from typing import Any

from fxtl_autopatch._rewrite.edits import prologue, substitute, surround
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target

PATCH = Patch("one safe_globals() block ending another early", needs=(), counts=True)

_open_blocks: list[tuple[object, frozenset[object]]] = []  # each manager, and its classes


def _open(manager: object, classes: Any) -> None:
    _open_blocks.append((manager, frozenset(classes)))


def _close(manager: object) -> None:
    for block in [block for block in list(_open_blocks) if block[0] is manager][-1:]:
        _open_blocks.remove(block)
        PATCH.prevented += not block[1].isdisjoint(_in_blocks())


def _in_blocks() -> set[object]:
    return set().union(*(classes for _, classes in list(_open_blocks)))


@PATCH.step("torch._weights_only_unpickler")
def apply(target: Target) -> None:
    target.only_with("_safe_globals", since=(2, 6))
    target.provide(open=_open, close=_close, in_blocks=_in_blocks, clear_blocks=_open_blocks.clear)
    adding = surround(
        "_add_safe_globals(self.safe_globals)", by="_fxtl_open(self, self.safe_globals)"
    )
    target.edit("_safe_globals.__enter__", adding)
    removing = surround("_remove_safe_globals()", by="_fxtl_close(self)\nBODY")
    target.edit("_safe_globals.__exit__", removing)
    both = substitute("_marked_safe_globals_set", by="HERE | _fxtl_in_blocks()")
    target.edit("_get_safe_globals", both)
    target.edit("_get_user_allowed_globals", both)
    target.edit("_clear_safe_globals", prologue("_fxtl_clear_blocks()"))
