"""`with torch.serialization.safe_globals(...)`.

Shared, a block lets every thread unpickle its classes, and its end takes them from another block
that is still open. Now a thread may load what the open blocks that it sees allow, and what
add_safe_globals() allowed for the whole process.
"""

from typing import Any

from ..._rewrite.edits import prologue, substitute, surround
from ..._rewrite.target import Target
from ..._state.blocks import Entry, Switch, leaving
from ..._torch.callers import called_by_user

_allowed = Switch(frozenset())


def _open(manager: object, classes: Any) -> None:
    allowed = frozenset(classes)
    Entry(
        manager, [_allowed], by_user=called_by_user("torch._weights_only_unpickler"), value=allowed
    )


def _in_blocks() -> set[object]:
    # Each block holds only its own, so that nothing outlasts the block that asked for it.
    blocks = _allowed.visible()
    _allowed.meetings += len(blocks) < len(_allowed.holders)
    return set().union(*(block.shared for block in blocks))


def _clear_blocks() -> None:
    for block in _allowed.visible():
        block.shared = frozenset()


def apply(target: Target) -> None:
    target.only_with("_safe_globals", since=(2, 6))
    target.provide(open=_open, leaving=leaving, in_blocks=_in_blocks, clear_blocks=_clear_blocks)
    adding = surround(
        "_add_safe_globals(self.safe_globals)", by="_fxtl_open(self, self.safe_globals)"
    )
    target.edit("_safe_globals.__enter__", adding)
    removing = surround("_remove_safe_globals()", by="with _fxtl_leaving(self): BODY")
    target.edit("_safe_globals.__exit__", removing)
    both = substitute("_marked_safe_globals_set", by="HERE | _fxtl_in_blocks()")
    target.edit("_get_safe_globals", both)
    target.edit("_get_user_allowed_globals", both)
    target.count(_allowed)
    target.edit("_clear_safe_globals", prologue("_fxtl_clear_blocks()"))
