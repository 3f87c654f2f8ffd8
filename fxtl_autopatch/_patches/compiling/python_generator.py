"""Python's generator, on the versions that restore it from C++.

C++ saves it before Dynamo's frame callback, rewinds it afterwards, and then files the code that the
callback returned. The rewind cannot be left out. So the callback itself undoes what this thread
drew, and if the generator has moved even so, the first look at that code brings it forward again.
"""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..._rewrite.edits import surround, wrap_body
from ..._rewrite.target import Target
from .generator_scopes import Scope


@contextmanager
def _compiling() -> Iterator[None]:
    state = random.getstate()
    with Scope() as scope:
        try:
            yield
        finally:
            scope.python(random.setstate)(state)


class _Callback:
    def __enter__(self) -> "_Callback":
        self._saved, self._result = random.getstate(), None
        return self

    def returns(self, result: Any) -> Any:
        self._result = result
        return result

    def __exit__(self, *error: object) -> None:
        result: Any = self._result
        if getattr(result, "guarded_code", None) and (state := random.getstate()) != self._saved:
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
        surround("with compile_lock: ...", by="with compile_lock, _fxtl_compiling(): BODY"),
        wrap_body(
            "with _fxtl_Callback() as _fxtl_callback: BODY",
            returning="_fxtl_callback.returns(HERE)",
        ),
        compiling=_compiling,
        Callback=_Callback,
    )
