"""Lets one thread change a model for a while, and keeps those changes from all other threads.

All that a module holds is in its `__dict__`. A *view* splits modules in two: one dict for the
thread that opens it and its helpers, and another for everyone else. One of the two is the module's
own, and the other is a copy, with its own tables of parameters and buffers.

The thread that opens the view keeps the module's own dict and tables, since hooks and wrappers may
refer to them. It gets the copy only if another thread is using torch at that moment, for that
thread may be halfway through `model.parameters()`. Even then it keeps each of the model's lists and
dicts that a hook, a closure or any other object refers to.

When the view ends, whatever has been left changed on either side is changed for everyone. Where
both sides have changed one thing, the other threads' change stays.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from operator import is_
from typing import Any

from torch.utils import _pytree as pytree

from fxtl_autopatch._state import shared_changes
from fxtl_autopatch._state.blocks import Block
from fxtl_autopatch._state.company import note_use, others_use_torch
from fxtl_autopatch._state.threads import local

from . import _dicts
from ._dicts import MISSING, Members, Side, common, installed_for, open_views, side_of
from ._reach import (
    TABLES,
    Modules,
    all_modules,
    containers_in,
    copy_of,
    is_leaf,
    unaliased_containers,
)

_HAS_GIL = getattr(sys, "_is_gil_enabled", lambda: True)()


def _carry_over(before: Members, after: Members, onto: Members) -> None:
    """Make in `onto` the changes that led from `before` to `after`."""
    onto.update({name: new for name, new in after.items() if before.get(name, MISSING) is not new})
    for name in before.keys() - after.keys():
        onto.pop(name, None)


def _has_contents(container: Any, contents: Any) -> bool:
    leaves, shape = pytree.tree_flatten(container, is_leaf)
    return shape == contents[1] and all(map(is_, leaves, contents[0]))


class OwnSide(Side):
    """A view's side of one module. `copies` are by the id of the original, so that a table or a
    list that two modules share stays shared."""

    has_ended = False

    def __init__(self, others: Side, copies: dict[int, Any], *, gets_copy: bool) -> None:
        self.module, self.others, self.gets_copy = others.module, others, gets_copy
        original, copy = others.members, others.members.copy()
        self.tables_before: dict[str, Members] = {}
        for name in TABLES:
            if isinstance(table := copy.get(name), dict):
                self.tables_before[name] = before = table.copy()
                copy[name] = copies.setdefault(id(table), before.copy())
        self.members, self.for_others = (copy, original) if gets_copy else (original, copy)
        self.before = self.for_others.copy()
        self.containers: dict[str, tuple[Any, Any]] = {}  # each original, and what it held
        self.lent_copies: list[str] = []  # the containers of which this side has the copy

    def copy_containers(self, copies: dict[int, Any], unaliased: set[int]) -> None:
        """Give the other threads copies of the module's lists and dicts. They keep those that are
        `unaliased`, for one may be in the middle of `model.losses.append(step())`."""
        for name, value in containers_in(self.before).items():
            copy = copy_of(value, copies)
            if id(value) in unaliased:
                self.members[name] = copy
                self.lent_copies.append(name)
            else:
                self.containers[name] = value, pytree.tree_flatten(copy, is_leaf)
                self.for_others[name] = self.before[name] = copy

    def end(self) -> None:
        others, self.has_ended = self.others, True
        while isinstance(others, OwnSide) and others.has_ended:  # the outer view has ended first
            others = others.others
            others.was_used = True
        # An RNN must not be left with its list of stand-ins. The next call would mend that in two
        # assignments, and a view that began between them would copy half of the repair.
        if self.gets_copy or others.was_used or "_flat_weights" in self.before:
            for name, before in self.tables_before.items():
                self._merge(before, self.members[name], others.members[name])
            for name in self._left_to(others):
                self.before.pop(name, None)  # so that the other threads' value wins the merge
            self._merge(self.before, self.members, others.members)
            others.was_used = True
        if not self.gets_copy:
            others.members, others.is_lent = self.members, False

    def _merge(self, before: Members, own: Members, theirs: Members) -> None:
        _carry_over(before, latest := theirs.copy(), own)
        if self.gets_copy:
            _carry_over(latest, own, theirs)

    def _left_to(self, others: Side) -> Iterator[str]:
        """The names whose values the other threads keep, even if they have not assigned them."""
        yield from (*TABLES, *self.lent_copies) if self.gets_copy else ()
        # An RNN or a pruned layer derives these in each call, and a call may be under way.
        yield from ("_flat_weights", "_flat_weight_refs")
        if self.before.get("_forward_pre_hooks") and not isinstance(others, OwnSide):
            yield "weight"
        for name, (original, contents) in self.containers.items() if others.was_used else ():
            # If export has put back an equal list, the other threads keep their copy, for one may
            # be about to append to it.
            own = self.members.get(name)
            is_put_back = own is not original and _has_contents(own, contents)
            if is_put_back or not _has_contents(self.before.get(name), contents):
                yield name


class View:
    """Its `sides` hide those of the `outer` views, which this thread was already in."""

    def __init__(self, model: Any, *, for_export: bool, copies_containers: bool) -> None:
        self.model, self.copies_containers = model, copies_containers
        self.outer: tuple[View, ...] = open_views.get()
        self.sides: dict[int, OwnSide] = {}
        self.split: set[int] = set()  # the modules that it keeps split
        self.keys_of_model: set[int] | None = None  # found when first needed
        self.hooked: set[type] = set()
        for_helpers = not for_export and all(view.block.for_helpers for view in self.outer)
        self.block = Block(open_views, (self, *self.outer), for_helpers=for_helpers)

    def model_has(self, key: int) -> bool:
        model = self.model  # read first, for another thread may be closing the view
        if self.keys_of_model is None:
            self.keys_of_model = set(all_modules(model))
        return key in self.keys_of_model

    def cover(self, modules: Modules) -> None:
        """Split these modules, and take a side of each."""
        for kind in set(map(type, modules.values())):
            self.hooked.add(kind)
            shared_changes.hold((__name__, kind), self, partial(_dicts.hook_on, kind))
        for key, module in modules.items():
            self.split.add(key)
            if key not in common:
                common[key] = Side(module, object.__getattribute__(module, "__dict__"))
            common[key].views.add(self)
        others = {key: side_of(key, self.outer) for key in modules}
        gets_copy = any(side.is_lent for side in others.values()) or others_use_torch()
        self._take_sides(others, gets_copy=gets_copy)
        if not gets_copy and others_use_torch():  # a thread has turned to torch this very moment
            self._end_sides(list(others))
            self._take_sides(others, gets_copy=True)

    def _take_sides(self, others: dict[int, Side], *, gets_copy: bool) -> None:
        copies: dict[int, Any] = {}
        lends_containers = gets_copy and self.copies_containers
        unaliased = (
            unaliased_containers([s.members for s in others.values()])
            if lends_containers
            else set()
        )
        for key, other in others.items():
            self.sides[key] = own = OwnSide(other, copies, gets_copy=gets_copy)
            if self.copies_containers:
                own.copy_containers(copies, unaliased)
            if not gets_copy:
                other.was_used, other.is_lent, other.members = False, True, own.for_others

    def _end_sides(self, keys: list[int]) -> None:
        for key in keys:
            self.sides[key].end()
            del self.sides[key]

    def rejoin(self) -> None:
        """Leave the modules with the other threads' dicts. A forked child does only this, for the
        views of the threads that it lacks."""
        for key in self.split:
            if side := common.get(key):
                side.views.discard(self)
                if not side.views:
                    installed_for.pop(key, None)
                    object.__setattr__(side.module, "__dict__", side.members)
                    del common[key]
        if still_split := common.keys() & self.split:
            _dicts.install(still_split)

    def close(self) -> None:
        with shared_changes.lock:
            self._end_sides(list(self.sides))
            self.block.close()
            # A helper may keep the block for long, which must not keep the model.
            self.keys_of_model, self.model, self.block.shared = set(), None, self.outer
            self.rejoin()
            shared_changes.release(self, self)
            for kind in self.hooked:
                shared_changes.release((__name__, kind), self)


@contextmanager
def opened(
    model: Any, modules: Modules, *, for_export: bool = False, copies_containers: bool = False
) -> Iterator[None]:
    """Give this thread, and the helpers that it starts, a view of these modules of the model.

    An export records no operator of another thread's, so no helper shares its view. Work that ends
    by putting back the model's lists and dicts would undo other threads' edits of them, so it needs
    a view that `copies_containers` for those threads.
    """
    note_use()
    view = View(model, for_export=for_export, copies_containers=copies_containers)
    try:
        view.block.begin()
        with shared_changes.lock:
            shared_changes.hold(view, view, lambda: (lambda: None, view.rejoin))
            view.cover(modules)
            # With no GIL, another thread could install its dict in the middle of a quick read.
            if _dicts.install(modules) and _HAS_GIL:
                installed_for.update(dict.fromkeys(modules, local.values))
        yield
    finally:
        try:
            view.close()
        except KeyboardInterrupt:
            view.close()
            raise


def assign(module: Any, name: str, value: Any = MISSING) -> bool:
    """As `_dicts.write`. A swapped forward may store what it derives from the stand-ins anywhere in
    the model, as in `self.product = self.a.weight @ self.b.weight`, so the view covers that too."""
    key, views = id(module), open_views.get()
    for view in views:
        if not any(key in each.sides for each in views) and view.model_has(key):
            with shared_changes.lock:
                if view.block.is_open and key not in view.sides:
                    view.cover({key: module})
                    _dicts.install([key])
    return _dicts.write(module, name, value)
