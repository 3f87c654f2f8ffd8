"""Export ends by putting back every plain attribute that the model had when it began.

That undoes what another thread has assigned meanwhile, such as a count of steps. Export also
watches all threads' assignments of buffers, and raises in theirs. Now it minds its own alone, and
two exports of one model take turns.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..._errors import NotNeeded
from ..._rewrite.edits import locked, substitute, within
from ..._rewrite.target import Target
from ..._state import shared_changes
from ..._state.hooks import OwnWork, inside
from ..._state.locks import lock_of
from ..._state.slots import RaceCount
from ..._state.threads import has_company, owner

_MISSING = object()
_exports: list["_Export"] = []
_kept = RaceCount()


class _Export(OwnWork):
    def __init__(self, model: Any) -> None:
        super().__init__(with_helpers=False)
        # By a module's `__dict__` and a name in it: the value before another thread first
        # assigned, and that thread's latest.
        self.foreign: dict[int, dict[str, tuple[Any, Any]]] = {
            id(vars(module)): {} for module in model.modules()
        }

    def attributes(self, members: dict[str, Any]) -> "_Attributes":
        return _Attributes(members, self.foreign.get(id(members), {}))


class _Attributes:
    """Takes the place of a module's `__dict__`, where export compares and restores it."""

    def __init__(self, members: dict[str, Any], foreign: dict[str, tuple[Any, Any]]) -> None:
        self.members, self.foreign = members, foreign

    def items(self) -> list[tuple[str, Any]]:
        members = self.members.copy()
        for name, (before, latest) in self.foreign.copy().items():
            if members.get(name, _MISSING) is latest:
                members[name] = before
        return [(name, value) for name, value in members.items() if value is not _MISSING]

    def update(self, saved: dict[str, Any]) -> None:
        for name, value in saved.items():
            if name in self.foreign:
                _kept.races_prevented += 1
                value = self.foreign[name][1]
            self.members[name] = value


@functools.cache
def _noting(stock: Any) -> Any:
    @functools.wraps(stock)
    def assign(module: Any, name: str, value: Any) -> None:
        for export in _exports[:]:
            foreign = export.foreign.get(id(vars(module)))
            if foreign is not None and export not in inside.get():
                before = foreign[name][0] if name in foreign else vars(module).get(name, _MISSING)
                foreign[name] = before, value
        stock(module, name, value)

    vars(assign)["_torchdynamo_inline"] = stock  # which Dynamo is to trace in its place
    return assign


def _prepare() -> shared_changes.Change:
    return shared_changes.assignment(
        torch.nn.Module, "__setattr__", _noting(torch.nn.Module.__setattr__)
    )


@contextmanager
def _watching(model: Any) -> Iterator[Any]:
    if not has_company():
        yield lambda members: members
        return
    export = _Export(model)
    with export, shared_changes.holding(__name__, _prepare):
        try:
            _exports.append(export)
            yield export.attributes
        finally:
            _exports.remove(export)


def restoring_before_it_moved(target: Target) -> None:
    if target.version >= (2, 9):
        raise NotNeeded("the function that restores attributes is in another module")
    restoring(target)


def restoring(target: Target) -> None:
    name = "_detect_attribute_assignment"
    target.only_with(name, since=(2, 6))
    members = substitute("(...).__dict__", by="_fxtl_attributes(HERE)")
    target.edit(
        name, members, within("_fxtl_watching(mod) as _fxtl_attributes"), watching=_watching
    )
    target.declare("torch.nn.Module.__setattr__", "is wrapped during an export beside threads")
    target.count(_kept)


def _while_exporting(hook: Any) -> Any:
    """The hook is registered for every module of the process."""
    exporter = owner()

    def own_hook(*args: Any) -> Any:
        return hook(*args) if owner() is exporter else None

    return own_hook


def buffers(target: Target) -> None:
    target.only_with("register_buffer_assignment_hook", since=(2, 6))
    edit = substitute("_map_assigned_buffer_to_proxy", by="_fxtl_while_exporting(HERE)")
    target.edit("register_buffer_assignment_hook", edit, while_exporting=_while_exporting)


def turns(target: Target) -> None:
    lock = functools.partial(lock_of, count=_kept, admits_helpers=False)
    target.edit("_export", locked("_fxtl_lock_of(mod)"), lock_of=lock)
