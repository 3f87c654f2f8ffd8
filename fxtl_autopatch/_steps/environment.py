"""TrainingArguments passes its precision and its compiler to accelerate in `os.environ`."""

import os
import threading
import weakref
from typing import Any

from fxtl_autopatch._state import shared_changes
from fxtl_autopatch._state.slots import Slot
from fxtl_autopatch._state.threads import owner


class _Environment:
    """Takes the place of `os.environ`, and hides what another running thread has put there."""

    def __init__(self) -> None:
        self._own = Slot({})
        self._latest: dict[str, tuple[weakref.ref[Any], str, str | None]] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(os.environ, name)

    def __contains__(self, name: str) -> bool:
        return self.get(name) is not None

    def __getitem__(self, name: str) -> str:
        return self.get(name) or os.environ[name]

    def __setitem__(self, name: str, value: str) -> None:
        with shared_changes.lock:
            if name.startswith("ACCELERATE_") and (thread := owner()) is not None:
                before = self._before_others(name)
                self._latest[name] = weakref.ref(thread), value, before
                self._own.set(self._own.get() | {name: value})
            os.environ[name] = value

    def _before_others(self, name: str) -> str | None:
        actual = os.environ.get(name)
        writer, value, before = self._latest.get(name, (lambda: None, None, None))
        thread = writer()
        is_running = (
            thread is not None and thread is not threading.main_thread() and thread.is_alive()
        )
        return before if is_running and value == actual else actual

    def get(self, name: str, default: Any = None) -> Any:
        with shared_changes.lock:
            is_ours = name in self._latest and self._latest[name][1] == os.environ.get(name)
            value = (is_ours and self._own.get().get(name)) or self._before_others(name)
        return default if value is None else value


ENVIRONMENT = _Environment()
