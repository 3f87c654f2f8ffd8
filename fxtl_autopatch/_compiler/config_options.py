"""Before torch 2.12 a config option has one value, so `config.patch` in one thread changes it for
all. This puts a Switch behind each option that has been patched.
"""

import copy
import importlib
from collections import UserDict
from collections.abc import Iterable, Iterator
from typing import Any

from .._state import shared_changes
from .._state.blocks import Switch


def is_per_context() -> bool:
    """Whether this torch keeps each option in a ContextVar."""
    return hasattr(importlib.import_module("torch.utils._config_module"), "ContextVar")


def entries(config: Any, keys: Iterable[str]) -> Iterator[tuple[Any, str]]:
    """The config module and key of each of these options that exists, with aliases followed."""
    for key in keys:
        if alias := getattr(config._config.get(key), "alias", None):
            own = alias.removeprefix(f"{config.__name__}.")
            module, _, name = alias.rpartition(".")
            other = config if own != alias else importlib.import_module(module)
            if hasattr(other, "_config"):
                yield from entries(other, [own if other is config else name])
        elif key in config._config:
            yield config, key


def switches(config: Any, keys: Iterable[str]) -> list[Switch]:
    """The Switch behind each of these options, on a torch whose options are process-wide."""
    return [_switch(*entry) for entry in entries(config, keys)]


def _switch(config: Any, key: str) -> Switch:
    entry = config._config[key]
    if not hasattr(entry, "user_override"):
        return _in_table(config, key)
    with shared_changes.lock:
        if "_fxtl_switch" not in vars(entry):
            switch = vars(entry)["_fxtl_switch"] = Switch(entry.user_override)
            # Only entries that have been patched pay for the property.
            access = property(lambda _: switch.get(), lambda _, value: switch.set(value))
            entry.__class__ = type(type(entry).__name__, (type(entry),), {"user_override": access})
    return entry._fxtl_switch  # type: ignore[no-any-return]


class _Table(UserDict[str, Any]):
    """For the oldest versions, whose config is a plain dict of values."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.data = values
        self.switches: dict[str, Switch] = {}

    def __getitem__(self, key: str) -> Any:
        value = self.data[key]
        return self.switches[key].get() if key in self.switches else value

    def __setitem__(self, key: str, value: Any) -> None:
        self.data[key] = value
        if key in self.switches:
            self.switches[key].set(value)

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        return copy.deepcopy(dict(self), memo)


def _in_table(config: Any, key: str) -> Switch:
    with shared_changes.lock:
        if type(config._config) is dict:
            vars(config)["_config"] = _Table(config._config)
        table: _Table = config._config
        if key not in table.switches:
            table.switches[key] = Switch(table[key])
        return table.switches[key]
