"""A patch that failed halfway would leave torch broken for the user. So every change goes through a
Target, which stands for one module, logs each change for `diff`, and can undo them all.
"""

import sys
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import partial
from types import FunctionType
from typing import Any

from .._errors import NotNeeded, Unfamiliar
from .._state.helpers import Listener, listeners
from .._state.shared_changes import assignment
from .._state.slots import Slot
from .functions import all_functions, nested_code, reachable_functions
from .module_globals import add_property, to_properties
from .recompile import Edit, edit_in_place, original_code, take_back
from .source import Source, last_line

Version = tuple[int, int]


_listening: list[Listener] = []  # once for each patch that has asked, since two may share one


def _start_listening(listener: Listener) -> None:
    _listening.append(listener)
    if listener not in listeners:
        listeners.append(listener)


def _stop_listening(listener: Listener) -> None:
    _listening.remove(listener)
    if listener not in _listening and listener in listeners:
        listeners.remove(listener)


class Target:
    compiles = True  # whether its edits are to take effect, or only to be tried

    def __init__(self, source: Source, version: Version) -> None:
        self.module: Any = source.module
        self.source = source
        self.version = version  # of the library that is being patched
        # What was done, for the auditor.
        self.edits: list[tuple[FunctionType, list[Edit]]] = []
        self.attributes: list[tuple[str, str]] = []  # a full name, and what became of it
        self.others: list[Target] = []
        self._undo: list[Callable[[], object]] = []

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()

    def other(self, name: str) -> "Target":
        """Another module, already imported, whose changes are undone along with this one's."""
        target = type(self)(self._source_of(name), self.version)
        self._undo.append(target.undo)
        self.others.append(target)
        return target

    def _source_of(self, name: str) -> Source:
        return Source(sys.modules[name], late=self.source.late)

    # Looking

    def has(self, name: str) -> bool:
        return name in vars(self.module) or name in vars(type(self.module))

    def get(self, path: str) -> Any:
        """The module's attribute at a dotted path, which it must have."""
        value = self.module
        for name in path.split("."):
            if not hasattr(value, name):
                raise Unfamiliar(f"it has no {path}: {self.source.nearest(name)}")
            value = getattr(value, name)
        return value

    def function(self, path: str) -> FunctionType:
        """The function that is defined at this path, beneath any decorators."""
        name = path.rpartition(".")[2]

        def own(functions: list[FunctionType]) -> list[FunctionType]:
            return [f for f in functions if (f.__code__.co_name, f.__qualname__) == (name, path)]

        # Someone else may have put a wrapper in its place.
        found = own(reachable_functions(self.module, self.get(path))) or own(self.source.functions)
        if not (found := found or own(all_functions(self.module))):  # a mock may be in its place
            nearest = self.source.nearest(f"def {name}(")
            raise Unfamiliar(f"{path} is not a function of its own: {nearest}")
        return found[0]

    def include(self, closures: Iterable[object]) -> None:
        """Have edits reach these closures of the module's, which only other objects hold."""
        if self.compiles:  # an outline has none
            found = reachable_functions(self.module, None, *closures)
            self.source.functions.extend({*found} - {*self.source.functions})

    def unless_fixed(self, sign: str | bool) -> None:
        """Skip this step if torch has its own fix. The sign of that is a name in the module, or
        the result of a test."""
        if self.has(sign) if isinstance(sign, str) else sign:
            raise NotNeeded("PyTorch keeps this per thread itself")

    def only_with_cuda(self) -> None:
        if not sys.modules["torch._C"]._has_cuda:
            raise NotNeeded("this build of torch has no CUDA")

    def has_feature(self, name: str, since: Version) -> bool:
        """Whether the source uses `name`. From the version `since` on, it must."""
        if self.source.mentions(name):
            return True
        if self.version >= since:
            raise Unfamiliar(f"it has no {name}: {self.source.nearest(name)}")
        return False

    def only_with(self, name: str, since: Version) -> None:
        if not self.has_feature(name, since):
            raise NotNeeded(f"this torch is older than {name}")

    def only_from(self, since: Version, feature: str) -> None:
        """For a step whose module has no name by which to tell that torch has the feature."""
        if self.version < since:
            raise NotNeeded(f"this torch is older than {feature}")

    def only_if_imports(self, name: str) -> None:
        """For a step that follows `from module import name`, which some versions do not have."""
        if not self.has(name):
            raise NotNeeded(f"it does not import {name}")

    # Changing

    def change(self, make: Callable[[], object], undo: Callable[[], object]) -> None:
        """Any change that the methods below do not cover."""
        make()
        self._undo.append(undo)

    def listen(self, listener: Listener) -> None:
        """Have this listener told of what threads do."""
        self.change(partial(_start_listening, listener), partial(_stop_listening, listener))

    def declare(self, full_name: str, when: str, undo: Callable[[], object] = int) -> None:
        """Tell the auditor of a change that the patch makes only at certain times. One that would
        outlast the work for which it was made needs an `undo`."""
        self._undo.append(undo)
        self.attributes.append((full_name, when))

    def isolate(self, slots: Mapping[str, Slot], *, quick_in: Collection[str] = ()) -> None:
        """Make these globals thread-local. `quick_in` names the functions that warm calls use."""
        for name in slots:
            if isinstance(value := self.get(name), (ContextVar, threading.local)):
                raise Unfamiliar(f"{name} is now a {type(value).__name__}")
        names = set(slots)
        functions = self.source.naming(names)
        self.source.check_idle(functions)
        for name, slot in slots.items():
            self._move(name, slot)
        for function in functions:
            quick = function.__code__.co_name in quick_in
            self._edit_one(function, [to_properties(names, quick=quick)])

    def _move(self, name: str, slot: Slot) -> None:
        self._undo.append(add_property(self.source, name, slot))
        self.declare(f"{self.module.__name__}.{name}", "has a value for each thread")

    def provide(self, **helpers: object) -> None:
        """Add the names that templates use. They outlast an undo, for calls under way."""
        vars(self.module).update({f"_fxtl_{name}": value for name, value in helpers.items()})

    def edit(self, function: str, *edits: Edit, **helpers: object) -> None:
        """Edit the function at this path, and the closures that it has made so far."""
        self._edit([self.function(function)], edits, helpers)

    def edit_naming(self, name: str, *edits: Edit, **helpers: object) -> None:
        """Edit every function that uses this name or attribute."""
        found = self.source.naming({name}, exactly=False)
        # A dataclass's methods are generated, and have no source.
        if not (roots := [f for f in found if not f.__code__.co_filename.startswith("<")]):
            raise Unfamiliar(f"it has no {name}: {self.source.nearest(name)}")
        self._edit(roots, edits, helpers)

    def _edit(
        self, roots: list[FunctionType], edits: Collection[Edit], helpers: dict[str, object]
    ) -> None:
        self.provide(**helpers)
        inner = {
            (code.co_name, code.co_firstlineno)
            for root in roots
            for code in nested_code(root.__code__)[1:]
            if not code.co_name.startswith("<")
        }
        closures = [
            f
            for f in (self.source.functions if inner else ())
            if (f.__code__.co_name, f.__code__.co_firstlineno) in inner and f not in roots
        ]
        made = [edit for f in roots for edit in self._edit_one(f, list(edits))]
        inner_edits = [edit for edit in edits if edit.reaches_closures]
        made += [edit for f in closures for edit in self._edit_one(f, inner_edits)]
        for edit in edits:
            if edit not in made:
                code = original_code(roots[0])
                span = range(code.co_firstlineno, last_line(code) + 1)
                nearest = self.source.nearest(edit.expected, span)
                raise Unfamiliar(f"{roots[0].__qualname__}() has changed: {nearest}")

    def _edit_one(self, function: FunctionType, edits: list[Edit]) -> list[Edit]:
        if made := edit_in_place(function, self.source, edits, compiles=self.compiles):
            self._undo.append(partial(take_back, function, self.source, made))
            self.edits.append((function, made))
        return made

    def replace(self, path: str, wrap: Callable[[Any], Any]) -> None:
        """Rebind the attribute at this path to `wrap(what it is now)`."""
        parent, _, name = path.rpartition(".")
        owner, old = self.get(parent) if parent else self.module, self.get(path)
        old = vars(owner).get(name, old)  # a classmethod, say, and not the method that it binds
        self.change(lambda: setattr(owner, name, wrap(old)), lambda: setattr(owner, name, old))
        self.declare(f"{self.module.__name__}.{path}", "is replaced")

    def wrap_method(self, path: str, wrap: Callable[[Any], Any]) -> None:
        """Put `wrap(the method)` on a class, which may have inherited the method. Another library's
        wrapper may be there already, and one that is put on top of ours outlasts an undo."""
        parent, _, name = path.rpartition(".")
        if hasattr(type(stock := self.get(path)), "__get__"):  # or else it is a mock
            self.change(*assignment(self.get(parent) if parent else self.module, name, wrap(stock)))
            self.declare(f"{self.module.__name__}.{path}", "has a call-through wrapper")

    def wrap_context(self, name: str, generator: Callable[..., Iterator[object]]) -> None:
        """Make a @contextmanager function run `generator(the stock function, its arguments)`.

        This reaches those who have imported the function, too.
        """
        helper = self.get(name)
        if helper.__code__.co_freevars != ("func",):
            raise Unfamiliar(f"{name} is not a plain context manager")
        cell = helper.__closure__[0]
        stock: Callable[..., AbstractContextManager[object]] = contextmanager(cell.cell_contents)
        self._undo.append(partial(setattr, cell, "cell_contents", cell.cell_contents))
        cell.cell_contents = partial(generator, stock)
        self.declare(f"{self.module.__name__}.{name}", "is wrapped")
