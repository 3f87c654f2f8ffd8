"""Workers ignore the options that the main thread has set. Newer versions of torch keep even a
plain `config.option = value` to the thread that made it.

A recompile limit that is raised at start-up is then ignored by every worker. Now a thread that has
no value of its own reads the user's assignment: that of the job that it works for, or else the main
thread's. Patches, and torch's own assignments, are not handed on.
"""

import importlib
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from fxtl_autopatch._compiler.config_options import entries, is_per_context
from fxtl_autopatch._errors import NotNeeded
from fxtl_autopatch._rewrite.edits import prologue, substitute, surround, within
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state.callers import called_by_user
from fxtl_autopatch._state.helpers import Listener
from fxtl_autopatch._state.jobs import MAIN, Job
from fxtl_autopatch._state.slots import MutableSlot, Slot
from fxtl_autopatch._state.threads import CALLERS_CONTEXT, current, current_job, this_thread

PATCH = Patch("new threads ignoring options assigned before them", needs=())

_config: Any = importlib.import_module("torch.utils._config_module")
# Functions in these modules set an option for good, on behalf of whoever calls them.
_SETTERS = ("torch", "torch.nn.parallel.distributed")
_kept_by_context: ContextVar[dict[int, "_Marker"]] = ContextVar("assignments in tasks")


class _Marker:
    """Only a context of `contextvars` refers to one, so it is freed with the context."""


class _Assignment:
    """One `config.x = value`. In an asyncio task it ends with the task, as it does for torch,
    unless the task's context outlives it. That is so for the cells of a notebook, which are tasks
    that share one context."""

    def __init__(self, entry: Any, value: Any) -> None:
        self.value = value
        asyncio = sys.modules.get("asyncio")
        task = asyncio.current_task() if asyncio and asyncio._get_running_loop() else None
        self.task = None if task is None else weakref.ref(task)
        if task is not None:
            _kept_by_context.set(_kept_by_context.get({}) | {id(entry): (marker := _Marker())})
            self._marker = weakref.ref(marker)

    def lasts(self) -> bool:
        if self.task is None:
            return True
        task = self.task()
        return self._marker() is not None and not (task and task.done())


def _record(config: Any, key: str) -> None:
    entry, job = config._config[key], current_job()
    made = _Assignment(entry, entry.user_override.get())
    earlier = job.options.get(id(entry), ()) if made.task else ()
    job.options[id(entry)] = (*(other for other in earlier if other.lasts()), made)
    _link(config, key)


class _AcrossTasks(Listener):
    """Torch keeps an assignment for the thread, so the helpers of its later tasks must see it."""

    def task_begins(self, task: Job, previous: Job) -> None:
        task.options |= previous.options


def _assigned(job: Job, entry: Any) -> Any:
    for made in reversed(job.options.get(id(entry), ())):
        if made.lasts():
            return made.value
    return _config._UNSET_SENTINEL


_linked: dict[str, set[str]] = {}  # by config module, the keys that the user has set or patched
_patches: ContextVar[tuple[tuple[Any, Any], ...]] = ContextVar("open patches", default=())
_in_patch_method = Slot(False)
_before = MutableSlot(dict, for_helper=None)  # what torch will put back, by id(entry)
_copies_of_main: dict[int, Any] = {}  # by id(entry)


def _is_untouched_copy(entry: Any, value: Any) -> bool:
    """Torch stores a copy of a mutable default at the first read, for the reader to change."""
    return type(value) in (list, set, dict) and bool(value == entry.default)


def _read(entry: Any) -> Any:
    unset, own, job = _config._UNSET_SENTINEL, entry.user_override.get(), current_job()
    if own is not unset and not (_is_untouched_copy(entry, own) and _assigned(job, entry) is unset):
        return own
    value = current().get(CALLERS_CONTEXT, {}).get(entry.user_override, unset)
    for parent in job.lineage():
        if value is unset and parent.thread is not job.thread:
            value = _assigned(parent, entry)
    if value is unset and job is not MAIN:
        value = _copies_of_main.get(id(entry), unset)
        value = unset if _is_untouched_copy(entry, value) else value
    return own if value is unset else value


def _copying(config: Any, key: str, copy: Any) -> Any:
    """The main thread may go on to change its copy of a mutable default in place."""
    if current_job() is MAIN and type(copy) in (list, set, dict):
        _copies_of_main[id(config._config[key])] = copy
        _link(config, key)
    return copy


def _link(config: Any, key: str) -> None:
    config._config[key]._fxtl_linked = True
    _linked.setdefault(config.__name__, set()).add(key)


@contextmanager
def _assigning(config: Any, key: str) -> Iterator[None]:
    entry, thread = vars(config).get("_config", {}).get(key), this_thread()
    if entry is None or entry.alias:
        yield
    elif _in_patch_method.get() or not called_by_user(exactly=_SETTERS):
        with _temporarily(entry, thread):
            yield
    else:
        yield
        _before.get().pop(id(entry), None)
        patched = (pair for c, patch in _patches.get() for pair in entries(c, patch.changes))
        if thread is not None and (config, key) not in patched:
            _record(config, key)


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
    with _in_patch_method.set_to(True):
        yield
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


@PATCH.step("torch.utils._config_module")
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
    copying = substitute("copy.deepcopy(config.default)", by="_fxtl_copying(self, name, HERE)")
    target.edit("ConfigModule.__getattr__", reading("config"), copying, copying=_copying)
    target.edit("ConfigModule._is_default", reading("config_val"))
    has_own_caches = target.has_feature("_hash_dirty_var", since=(2, 13))  # before, threads share
    target.edit("ConfigModule._get_dict", reading("entry"), *[forget] * has_own_caches)
    if has_own_caches:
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
    target.listen(_AcrossTasks())
