"""Finds the modules that a swap of tensors can change, so that a view need cover no others, and
the lists and dicts that can be reached only through a module.
"""

import gc
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from itertools import filterfalse
from typing import Any

import torch

Modules = dict[int, Any]  # by id
TABLES = ("_parameters", "_buffers")
_CONTAINERS = (list, dict, OrderedDict, defaultdict, deque)


def _references(members: Mapping[str, Any], name: str) -> int:
    return sys.getrefcount(members.get(name))


_UNSHARED = _references({"table": {}}, "table")  # for a table that only its module refers to


def all_modules(model: Any) -> Modules:
    """The model's modules, and any whose tables they share without registering it, as in
    `self._parameters, self.run = layer._parameters, layer.forward`."""
    found = {id(module): module for module in torch.nn.Module.modules(model)}
    for members in list(map(vars, found.values())):
        if shared := [name for name in TABLES if _references(members, name) > _UNSHARED]:
            # The referents are a bound method's module, the items of a list, and so on.
            for held in (*members.values(), *gc.get_referents(*members.values())):
                if issubclass(type(held), torch.nn.Module) and any(
                    vars(held).get(name) is members.get(name) for name in shared
                ):
                    found[id(held)] = held
    return found


def modules_holding(accessor: Any, paths: Iterable[str]) -> Modules:
    """The modules in which torch's accessor is about to swap the tensors at these paths.

    That is all of them if a table is shared, or if a wrapper such as `torch.compile`'s may pass the
    assignment on. So it is if a path is wrong, which is torch's to report.
    """
    found = {}
    with suppress(Exception):
        for path in paths:
            prefix, _, name = path.rpartition(".")
            module = accessor.get_submodule(prefix)
            found[id(module)], members = module, module.__dict__
            table = "_parameters" if name in members["_parameters"] else "_buffers"
            is_entry = name in members[table] and _references(members, table) == _UNSHARED
            if not is_entry and name not in members:
                break
        else:
            return found
    return all_modules(accessor.module)


@cache
def _standard_names() -> frozenset[str]:
    return frozenset(vars(torch.nn.Module()))


def is_leaf(value: object) -> bool:
    return type(value) not in _CONTAINERS


def copy_of(value: Any, copies: dict[int, Any]) -> Any:
    """Copy nested containers, and nothing else. One that is in two places gets one copy."""
    if id(value) not in copies:
        copies[id(value)] = copy = value.copy()
        for key, item in list(copy.items() if isinstance(copy, dict) else enumerate(copy)):
            if not is_leaf(item):
                copy[key] = copy_of(item, copies)
    return copies[id(value)]


def containers_in(members: dict[str, Any]) -> dict[str, Any]:
    """The lists and dicts that the program has put on a module."""
    found = {name: value for name, value in members.copy().items() if not is_leaf(value)}
    return {name: value for name, value in found.items() if name not in _standard_names()}


def _is_frozen() -> bool:
    """Whether `gc.freeze()` has been called. Python 3.12 counts some objects as frozen anyway."""
    return bool(gc.get_freeze_count()) and id(sys.modules) not in map(id, gc.get_referrers(sys))


def unaliased_containers(dicts: list[dict[str, Any]]) -> set[int]:
    """The ids of the containers in these modules' dicts to which, and into which, no other object
    refers. A call that is under way is no object. `gc.freeze()` hides what would refer to them."""
    found = [value for members in dicts for value in containers_in(members).values()]
    found = list({id(value): value for value in found}.values())  # modules may share one
    outermost = {id(value): id(value) for value in found}  # for each, the one that it is inside
    if not found or _is_frozen():
        return set()
    aliased: set[int | None] = set()
    for value in found:
        for inner in filterfalse(is_leaf, gc.get_referents(value)):
            if id(inner) in outermost:  # as after `self.tap = Tap(self.skips["encoder"])`
                aliased |= {outermost[id(inner)], outermost[id(value)]}
            else:
                outermost[id(inner)] = outermost[id(value)]
                found.append(inner)
    everything = tuple(found)
    own = {id(found), id(everything), *map(id, dicts), *outermost}
    holders = [holder for holder in gc.get_referrers(*everything) if id(holder) not in own]
    aliased |= {outermost.get(id(held)) for held in gc.get_referents(*holders)}
    return set(outermost.values()) - aliased
