"""Gives a thread its own view of some of a model's state, for as long as it has changed it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from .._state import helpers, shared_changes
from .._state.blocks import Switch

# This thread's copies: of tables by their id, and of attributes by the module's id and the name.
copies = Switch({})
_MISSING = object()


class Table(dict[str, Any]):
    """Stands in a module for its `_parameters` or `_buffers`, and acts on this thread's copy if it
    has one. Only Dynamo's guards read the items that it stores itself, from C."""

    def __init__(self, shared: dict[str, Any]) -> None:
        super().__init__(shared)
        self.shared = shared

    def own(self) -> dict[str, Any]:
        return copies.get().get(id(self.shared), self.shared)  # type: ignore[no-any-return]

    def show_to_guards(self) -> dict[str, Any]:
        dict.update(self, own := self.own())
        return own

    def __setitem__(self, name: str, value: Any) -> None:
        self.own()[name] = value
        dict.__setitem__(self, name, value)

    def __reduce_ex__(self, protocol: object) -> Any:
        return type(self.shared), (), None, None, iter(self.items())


def _on_own(method: str) -> Callable[..., Any]:
    return lambda table, *args, **kwargs: getattr(table.own(), method)(*args, **kwargs)


_OPERATORS = ("getitem", "delitem", "contains", "iter", "reversed", "len", "eq", "ne", "or", "repr")
_METHODS = ("get", "keys", "values", "items", "copy", "pop", "popitem", "setdefault", "update")
for _method in (*(f"__{name}__" for name in _OPERATORS), *_METHODS, "clear"):
    setattr(Table, _method, _on_own(_method))


class _Attribute:
    """Stands on a class for an attribute that its instances keep in their `__dict__`."""

    def __init__(self, name: str) -> None:
        self.name = name

    def _holder(self, module: Any) -> dict[str, Any]:
        return copies.get().get((id(module), self.name), vars(module))  # type: ignore[no-any-return]

    def __get__(self, module: Any, owner: object = None) -> Any:
        if module is None or self.name not in (holder := self._holder(module)):
            raise AttributeError(self.name)
        return holder[self.name]

    def __set__(self, module: Any, value: Any) -> None:
        self._holder(module)[self.name] = value

    def __delete__(self, module: Any) -> None:
        self.__get__(module)
        del self._holder(module)[self.name]


def _put_table(module: Any, name: str) -> shared_changes.Change:
    members = vars(module)
    shared = members[name]
    table = Table(shared)

    def take_back() -> None:
        if members.get(name) is table:
            members[name] = shared

    return partial(members.__setitem__, name, table), take_back


@contextmanager
def own_view(
    tables_of: Iterable[Any],
    attributes: Iterable[tuple[Any, str, type]],
    *,
    for_helpers: bool = True,
) -> Iterator[None]:
    """Copy these modules' tensor tables, and these attributes: a module, a name and the class to
    watch it on. What this thread has not put back at the end is then changed for everyone."""
    outer, own, before = copies.get(), {}, []
    with ExitStack() as stack:

        def copy(key: object, shared: dict[str, Any], names: Iterable[str] | None = None) -> None:
            source = outer.get(key, shared)
            own[key] = (
                source.copy() if names is None else {n: source[n] for n in names & source.keys()}
            )
            before.append((source, own[key].copy(), own[key]))

        for module in tables_of:
            for name in ("_parameters", "_buffers"):
                if isinstance(table := vars(module).get(name), dict) and table:
                    holding = shared_changes.holding(
                        (id(module), name), partial(_put_table, module, name)
                    )
                    stack.enter_context(holding)
                    if type(table := vars(module)[name]) is Table:
                        copy(id(table.shared), table.shared)
        for module, name, kind in attributes:
            watch = partial(shared_changes.assignment, kind, name, _Attribute(name))
            stack.enter_context(shared_changes.holding((kind, name), watch))
            copy((id(module), name), vars(module), {name})
        stack.callback(_keep_changes, before)
        block = stack.enter_context(copies.open(value=outer | own))
        if for_helpers:
            helpers.follow_helpers(helpers.FOR_GOOD)
            block.hand_to_helpers()
        yield


def _keep_changes(copied: list[Any]) -> None:
    for source, before, after in copied:
        source.update({k: v for k, v in after.items() if before.get(k, _MISSING) is not v})
        for name in before.keys() - after.keys():
            source.pop(name, None)
