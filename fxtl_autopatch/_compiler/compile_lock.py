"""Torch runs Dynamo without its compile lock in a few places, where a second thread's compile then
corrupts it. This is that lock as one of the package's, which also lets in its holder's helpers.
"""

import sys
from typing import Any

from .._state.locks import Lock, free_in_child
from .._state.threads import at_fork


def _stock() -> Any:
    return getattr(sys.modules.get("torch._dynamo.convert_frame"), "compile_lock", None)


class _DynamoLock(Lock):
    def mutex(self) -> Any:
        own = super().mutex()
        return (_stock() or own) if own is self._level.shared.mutex else own

    def is_mine(self) -> bool:
        return (lock := _stock()) is not None and lock._is_owned()


DYNAMO = _DynamoLock()
at_fork(after_in_child=lambda: free_in_child(_stock()))
