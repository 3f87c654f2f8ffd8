"""Newer versions of torch keep even a plain `config.option = value` to the thread that made it.

A recompile limit that is raised at start-up is then ignored by every worker. Now a thread starts
with the assignments of the thread that started it. Scoped patches are not handed on.
"""

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

from .._errors import NotNeeded
from .._target import Target
from .._threads import current

_ASSIGNED, _PATCHED = object(), object()
_RELAYS = ("__setattr__", "load_config")


def apply(target: Target) -> None:
    if not target.has("ContextVar"):
        raise NotNeeded("assignments are process-wide on this torch")
    home = vars(target.module)
    hooked: list[object] = []

    def noting(stock: Callable[[Any, str, Any], None]) -> Callable[[Any, str, Any], None]:
        @functools.wraps(stock)
        def assign(config: Any, name: str, value: Any) -> None:
            stock(config, name, value)
            frame: Any = sys._getframe(1)
            while frame.f_globals is home and frame.f_code.co_name in _RELAYS:
                frame = frame.f_back
            if frame.f_code.co_name == "assign" and frame.f_globals is globals():
                return  # the outer of two __setattr__ methods takes the note
            caller = frame.f_globals.get("__name__") or ""
            if frame.f_globals is home:
                step = {"__enter__": 1, "__exit__": -1}.get(frame.f_code.co_name, 0)
                depths = current().setdefault(_PATCHED, {})
                depths[config, name] = max(0, depths.get((config, name), 0) + step)
            # Most of torch's own assignments are taken back a moment later.
            elif not caller.startswith("torch.") and _lasts(config, name):
                current().setdefault(_ASSIGNED, {})[config, name] = value
                if not hooked:  # a program that assigns nothing keeps the stock Thread
                    hooked.append(True)
                    target.other(threading).replace("Thread.start", _handing_on)

        return assign

    target.replace("ConfigModule.__setattr__", noting)
    if target.has("_ImplicationConfigModule"):
        target.replace("_ImplicationConfigModule.__setattr__", noting)


def _lasts(config: Any, name: str) -> bool:
    return name in config._config and not current().get(_PATCHED, {}).get((config, name))


def _handing_on(stock: Callable[[threading.Thread], None]) -> Callable[[threading.Thread], None]:
    @functools.wraps(stock)
    def start(thread: threading.Thread) -> None:
        assigned = dict(current().get(_ASSIGNED, ()))
        if not assigned or thread.ident is not None:
            return stock(thread)
        own, run = vars(thread).get("run"), thread.run

        def run_with_options() -> None:
            if own is None:
                del vars(thread)["run"]
            else:
                vars(thread)["run"] = own
            for (config, name), value in assigned.items():
                setattr(config, name, value)
            run()

        vars(thread)["run"] = run_with_options
        return stock(thread)

    return start
