"""Puts a Switch behind a config option, the first time that the option is patched."""

import copy
import importlib
from collections.abc import Iterator, MutableMapping
from typing import Any

from .. import _holds
from .._threads import Switch, current


class Option(Switch):
    __slots__ = ()


def option(config: Any, key: str, *, follow_alias: bool = True) -> Any:
    """The option's switch, or None if there is no such option."""
    if key not in config._config:
        return None
    entry = config._config[key]
    if not hasattr(entry, "user_override"):
        return _in_table(config, key)
    if follow_alias and getattr(entry, "alias", None):
        module, _, key = entry.alias.rpartition(".")
        other = importlib.import_module(module)
        return option(other, key) if hasattr(other, "_config") else None
    with _holds.lock:
        if "_fxtl_option" not in vars(entry):
            found = vars(entry)["_fxtl_option"] = Option(entry.user_override)
            # Only entries that have been patched pay for the property.
            members = {"user_override": property(found.get, lambda _, value: found.set(value))}
            entry.__class__ = type(type(entry).__name__, (type(entry),), members)
    return entry._fxtl_option


def snapshot() -> dict[Option, Any]:
    """The options that the calling thread has patched."""
    return {key: value for key, value in current().items() if type(key) is Option}


class _Table(MutableMapping[str, Any]):
    """For the oldest versions, whose config is a plain dict of values."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.plain = values
        self.options: dict[str, Option] = {}

    def __getitem__(self, key: str) -> Any:
        value = self.plain[key]
        return self.options[key].get() if key in self.options else value

    def __setitem__(self, key: str, value: Any) -> None:
        self.plain[key] = value
        if key in self.options:
            self.options[key].set(value)

    def __delitem__(self, key: str) -> None:
        del self.plain[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.plain)

    def __len__(self) -> int:
        return len(self.plain)

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        return copy.deepcopy(dict(self), memo)


def _in_table(config: Any, key: str) -> Option:
    with _holds.lock:
        if type(config._config) is dict:
            vars(config)["_config"] = _Table(config._config)
        table: _Table = config._config
        return table.options.setdefault(key, Option(table[key]))
