"""Python's generator, on the versions that restore it from C++.

C++ saves it before Dynamo's frame callback, rewinds it afterwards, and then files the code that the
callback returned. The rewind cannot be left out. Beside other threads the compile draws from a
copy, so if the generator has moved, they moved it, and the first look at that code brings it
forward again.
"""

import random
from typing import Any

from ..._rewrite.edits import wrap_body
from ..._rewrite.target import Target
from ..._streams.routing import others_exist


class _Callback:
    def __enter__(self) -> "_Callback":
        self._saved, self._result = random.getstate() if others_exist() else None, None
        return self

    def returns(self, result: Any) -> Any:
        self._result = result
        return result

    def __exit__(self, *error: object) -> None:
        result: Any = self._result
        compiled = self._saved is not None and getattr(result, "guarded_code", None)
        if compiled and (state := random.getstate()) != self._saved:
            result.guarded_code = _GuardedCode(result.guarded_code, state)


class _GuardedCode:
    def __init__(self, real: object, state: Any) -> None:
        self._real, self._state = real, state

    def __getattr__(self, name: str) -> Any:
        if self._state is not None:
            random.setstate(self._state)
            self._state = None
        return getattr(self._real, name)


def apply(target: Target) -> None:
    target.edit(
        "CatchErrorsWrapper.__call__",
        wrap_body(
            "with _fxtl_Callback() as _fxtl_callback: BODY",
            returning="_fxtl_callback.returns(HERE)",
        ),
        Callback=_Callback,
    )
