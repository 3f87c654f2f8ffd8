"""Newer versions of torch keep even a plain `config.option = value` to the thread that made it.

A recompile limit that is raised at start-up is then ignored by every worker. Now a thread that has
no value of its own reads the user's assignment: that of the thread that started it, or else the
main thread's. Patches, and torch's own assignments, are not handed on.
"""

import functools
import importlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from ..._errors import NotNeeded
from ..._rewrite.edits import prologue, substitute, surround, within
from ..._rewrite.target import Target
from ..._state import holds
from ..._state.slots import MutableSlot, Slot, Tally
from ..._state.threads import CALLERS_CONTEXT, current, owner, this_thread
from ..._torch.callers import called_by_user
from ..._torch.config_options import entries, is_per_context

_config: Any = importlib.import_module("torch.utils._config_module")


class _Assignments:
    """One thread's. An asyncio task's last only as long as the task, as they do for torch."""

    def __init__(self, parent: "_Assignments | None" = None) -> None:
        self.parent = parent
        self._made: dict[int, list[tuple[Any, Any]]] = {}  # id(entry) -> [(value, task)]

    def record(self, entry: Any) -> None:
        asyncio = sys.modules.get("asyncio")
        task = asyncio.current_task() if asyncio and asyncio._get_running_loop() else None
        others = [(v, t) for v, t in self._lasting(entry) if task and t is not task]
        self._made[id(entry)] = [*others, (entry.user_override.get(), task)]

    def _lasting(self, entry: Any) -> list[tuple[Any, Any]]:
        return [
            (v, task) for v, task in self._made.get(id(entry), ()) if not (task and task.done())
        ]

    def value(self, entry: Any) -> Any:
        made = self._lasting(entry)
        return made[-1][0] if made else _config._UNSET_SENTINEL


_threads: "weakref.WeakKeyDictionary[threading.Thread, _Assignments]" = weakref.WeakKeyDictionary()
_linked: dict[str, set[str]] = {}  # by config module, the keys that the user has set or patched
_patches: ContextVar[tuple[tuple[Any, Any], ...]] = ContextVar("open patches", default=())
_in_patch_method = Slot(False)
_before = MutableSlot(dict, for_helper=None)  # what torch will put back, by id(entry)
_handed_on = Tally()


def _read(entry: Any) -> Any:
    unset, own = _config._UNSET_SENTINEL, entry.user_override.get()
    thread, main = owner(), threading.main_thread()
    mine = _threads.get(thread) if thread else None
    # Torch stores a copy of a mutable default at the first read.
    a_copy = type(own) in (list, set, dict) and own == entry.default
    if own is not unset and not (a_copy and (mine is None or mine.value(entry) is unset)):
        return own
    value = current().get(CALLERS_CONTEXT, {}).get(entry.user_override, unset)
    source = mine and mine.parent
    while value is unset and source:
        value, source = source.value(entry), source.parent
    if value is unset and thread is not main and main in _threads:
        value = _threads[main].value(entry)
    _handed_on.meetings += value is not unset
    return own if value is unset else value


def _link(config: Any, key: str) -> None:
    config._config[key]._fxtl_linked = True
    _linked.setdefault(config.__name__, set()).add(key)


@contextmanager
def _assigning(config: Any, key: str) -> Iterator[None]:
    entry, thread = vars(config).get("_config", {}).get(key), this_thread()
    if entry is None or entry.alias:
        yield
    elif _in_patch_method.get() or not called_by_user():
        with _temporarily(entry, thread):
            yield
    else:
        yield
        _before.get().pop(id(entry), None)
        patched = (pair for c, patch in _patches.get() for pair in entries(c, patch.changes))
        if thread is not None and (config, key) not in patched:
            _threads.setdefault(thread, _Assignments()).record(entry)
            _link(config, key)
            if thread is not threading.main_thread():
                holds.hold(__name__, __name__, _wrap_start)


@contextmanager
def _temporarily(entry: Any, thread: threading.Thread | None) -> Iterator[None]:
    """Torch restores an option by assigning what it read, which would hide later assignments."""
    unset, before = _config._UNSET_SENTINEL, _before.get()
    was_unset = entry.user_override.get() is unset
    if was_unset:
        seen = _read(entry), entry.env_value_default, entry.default
        before[id(entry)] = next((value for value in seen if value is not unset), unset)
    yield
    restored = not was_unset and entry.user_override.get() is before.get(id(entry), unset)
    if restored and thread is not threading.main_thread():
        entry.user_override.set(unset)


@contextmanager
def _patching(config: Any, patch: Any, *, entering: bool) -> Iterator[None]:
    outer = _in_patch_method.get()
    try:
        _in_patch_method.set(True)
        yield
    finally:
        _in_patch_method.set(outer)
    patches = list(_patches.get())
    if entering:
        patches.append((config, patch))
        for pair in entries(config, patch.changes) if called_by_user() else ():
            _link(*pair)  # for autograd's threads, which read their caller's context
    elif (config, patch) in patches:
        patches.remove((config, patch))
    _patches.set(tuple(patches))


def _forget_caches(config: Any) -> None:
    """Another thread's assignment cannot mark this thread's caches as stale."""
    if this_thread() is not threading.main_thread():
        for key in list(_linked.get(config.__name__, ())):
            config._hash_dirty_var.set(True)
            if hasattr(type(config), "_mark_get_dict_dirty"):
                config._mark_get_dict_dirty(key)


def _wrap_start() -> holds.Change:
    stock: Callable[[threading.Thread], None] = threading.Thread.start

    @functools.wraps(stock)
    def start(self: threading.Thread) -> None:
        starter = this_thread()
        if starter is not None and starter is not threading.main_thread() and starter in _threads:
            _threads.setdefault(self, _Assignments(_threads[starter]))
        stock(self)

    return holds.assignment(threading.Thread, "start", start)


def apply(target: Target) -> None:
    if not is_per_context():
        raise NotNeeded("assignments are process-wide on this torch")
    entry = target.get("_ConfigEntry")
    target.change(lambda: setattr(entry, "_fxtl_linked", False), lambda: None)
    target.provide(read=_read, assigning=_assigning, patching=_patching, forget=_forget_caches)

    def reading(name: str) -> Any:
        return substitute(
            f"{name}.user_override.get()", by=f"_fxtl_read({name}) if {name}._fxtl_linked else HERE"
        )

    def patching(config: str, entering: bool, of: str = "") -> Any:
        return within(f"_fxtl_patching({config}, self, entering={entering})", of=of)

    assigning, forget = within("_fxtl_assigning(self, name)"), prologue("_fxtl_forget(self)")
    target.edit("ConfigModule.__getattr__", reading("config"))
    target.edit("ConfigModule._is_default", reading("config_val"))
    target.edit("ConfigModule._get_dict", reading("entry"))
    if target.has_feature("_hash_dirty_var", since=(2, 13)):  # before, threads share one cache
        target.edit("ConfigModule._get_dict", forget)
        target.edit("ConfigModule.get_hash", forget)
    target.edit("ConfigModule.__setattr__", assigning)
    target.edit("ConfigModule.__delattr__", assigning)
    methods = {"__enter__": True, "__exit__": False}
    target.edit("ConfigModule.patch", *(patching("config", on, m) for m, on in methods.items()))
    if target.has_feature("_ImplicationConfigPatch", since=(2, 15)):
        direct = surround("self._set_raw_values()", by="with _fxtl_assigning(self, name): BODY")
        target.edit("_ImplicationConfigModule.__setattr__", direct)
        for method, on in methods.items():
            target.edit(f"_ImplicationConfigPatch.{method}", patching("self.config", on))
    when = "has a call-through wrapper once a thread other than the main one assigns an option"
    target.declare("threading.Thread.start", when)
    target.count(_handed_on)
