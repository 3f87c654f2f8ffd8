"""Lets one thread change a model for a while, and keeps those changes from all other threads.

All that a module holds is in its `__dict__`. A view is a second such dict, with its own tables of
parameters and buffers. The module really has the dict of the thread that changes it, so torch and
Dynamo do for that thread just what they do on stock. If no other thread uses torch, that thread
also keeps the original dict and tables, and the copy is for any thread that comes along.

When the view ends, whatever has been left changed on either side is changed for everyone.
"""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cache, partial
from operator import is_
from typing import Any

import torch
from torch.utils import _pytree as pytree

from .._state import shared_changes
from .._state.blocks import Block
from .._state.company import others_use_torch
from . import module_dicts
from .module_dicts import MISSING, Members, members_of, own_dicts, public

_TABLES = ("_parameters", "_buffers")
_CONTAINERS = (list, dict, OrderedDict, defaultdict, deque)
_NO_HELPERS = 0  # a key among a thread's own dicts, whose other keys are ids


def _carry_over(before: Members, after: Members, onto: Members, skip: Collection[str] = ()) -> None:
    """Make in `onto` the changes that led from `before` to `after`."""
    for name in [name for name in {**before, **after} if name not in skip]:
        if name not in after:
            onto.pop(name, None)
        elif after[name] is not before.get(name, MISSING):
            onto[name] = after[name]


@cache
def _standard_names() -> frozenset[str]:
    return frozenset(vars(torch.nn.Module()))


def _is_leaf(value: object) -> bool:
    return type(value) not in _CONTAINERS


class _View:
    """One module's original dict, and a copy of it."""

    def __init__(self, module: Any, *, keeps_original: bool) -> None:
        self.module, self.keeps_original = module, keeps_original
        self.original = members_of(module)
        self.before = self.original.copy()
        tables = [name for name in _TABLES if isinstance(self.before.get(name), dict)]
        self.tables = {name: self.before[name].copy() for name in tables}
        self.copy = self.before | {name: table.copy() for name, table in self.tables.items()}
        self.containers: dict[str, Any] = {}  # what those that were copied held at first

    def copy_containers(self, copies: dict[int, Any]) -> None:
        """`copies` makes sure that a list which two modules share stays one list."""
        for name, value in self.before.items():
            if not _is_leaf(value) and name not in _standard_names():
                self.containers[name] = contents = pytree.tree_flatten(value, _is_leaf)
                self.copy[name] = copies.setdefault(id(value), pytree.tree_unflatten(*contents))

    def begin(self) -> Members:
        """Returns this thread's dict."""
        if not self.keeps_original:
            return self.copy
        public[id(self.module)] = self.module, self.copy
        return self.original

    def end(self) -> None:
        """Carry over the changes that were made in the copy, which is then dropped."""
        onto = self.original if self.keeps_original else members_of(self.module)
        for name, before in self.tables.items():
            _carry_over(before, self.copy[name], onto[name])
        if self.keeps_original:
            skip = [name for name in self.containers if self._is_untouched(name)]
            public[id(self.module)] = self.module, self.original
        else:
            # What other threads have assigned stays. So do the tensors that an RNN or a pruned
            # layer derives from its parameters in each call, for such a call may be under way.
            skip = [name for name, old in self.before.items() if onto.get(name) is not old]
            skip += [*self.containers, "_flat_weights", "_flat_weight_refs"]
            skip += ["weight"] * bool(self.before.get("_forward_pre_hooks"))
        _carry_over(self.before, self.copy, onto, {*self.tables, *skip})

    def _is_untouched(self, name: str) -> bool:
        leaves, shape = pytree.tree_flatten(self.copy.get(name), _is_leaf)
        return shape == self.containers[name][1] and all(map(is_, leaves, self.containers[name][0]))


@contextmanager
def own_view(
    model: Any, *, for_export: bool = False, with_containers: bool = False, real: bool = True
) -> Iterator[None]:
    """Give this thread, and the helpers that it starts, a view of each of the model's modules.

    An export records no operator of another thread's, so no helper shares its view. Work that puts
    back the model's lists and dicts needs a view `with_containers`, which has copies of those too.
    Unless `real`, the modules keep the other threads' dicts, which suits work that never compiles.
    """
    modules = {id(module): module for module in torch.nn.Module.modules(model)}
    changes = {kind: partial(module_dicts.hook_on, kind) for kind in map(type, modules.values())}
    changes |= {key: partial(module_dicts.publishing, module) for key, module in modules.items()}  # type: ignore[misc]
    own, views = own_dicts.get() | ({_NO_HELPERS: {}} if for_export else {}), list[_View]()
    block = Block(own_dicts, own)

    def close() -> None:
        with shared_changes.lock:
            block.close()
            while views:
                views[-1].end()
                views.pop()
            module_dicts.make_real(modules if real else ())
            for key in reversed(changes):
                shared_changes.release((__name__, key), block)

    try:
        block.begin().for_helpers = _NO_HELPERS not in own
        with shared_changes.lock:
            # A thread that uses torch may be in the middle of reading the originals.
            is_first = real and not public and not others_use_torch()
            for key, change in changes.items():
                shared_changes.hold((__name__, key), block, change)
            copies: dict[int, Any] = {}
            for identity, module in modules.items():
                views.append(view := _View(module, keeps_original=is_first))
                if with_containers:
                    view.copy_containers(copies)
                own[identity] = view.begin()
            module_dicts.make_real(modules if real else ())
        yield
    finally:
        try:
            close()
        except KeyboardInterrupt:
            close()
            raise
