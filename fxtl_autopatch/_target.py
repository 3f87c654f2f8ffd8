"""What a patch works with: one module, the ways to change it, and a log to undo them."""

from collections.abc import Callable, Collection, Iterator
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

from ._errors import NotNeeded, Unfamiliar
from ._functions import nested_code
from ._per_thread import isolate
from ._recompile import Edit, edit_in_place
from ._source import Source
from ._threads import Slot


class Target:
    def __init__(self, module: ModuleType, source: Source) -> None:
        self.module: Any = module
        self.source = source
        self._undo: list[Callable[[], object]] = []
        self._others: list[Target] = []

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()

    def other(self, module: ModuleType) -> "Target":
        """Another module, whose changes are undone along with this one's."""
        target = Target(module, Source(module, late=self.source.late))
        self.on_undo(target.undo)
        self._others.append(target)
        return target

    def finish(self) -> None:
        """Let go of the source text."""
        for target in self._others:
            target.source.release()

    def has(self, name: str) -> bool:
        return name in vars(self.module)

    def get(self, path: str) -> Any:
        """The module's attribute at a dotted path, which it must have."""
        value = self.module
        for name in path.split("."):
            if not hasattr(value, name):
                raise Unfamiliar(f"it has no {path}")
            value = getattr(value, name)
        return value

    def unless_fixed(self, *signs: str) -> None:
        """Stand aside if the module has one of the names that came with PyTorch's own fix."""
        if any(map(self.has, signs)):
            raise NotNeeded("PyTorch keeps this per thread itself")

    def only_with(self, feature: str) -> None:
        """Stand aside if the module's source never speaks of `feature`."""
        if feature.lower() not in self.source.text.lower():
            raise NotNeeded(f"this torch has no {feature}")

    def isolate(
        self,
        slots: dict[str, Slot],
        *,
        if_present: dict[str, Slot] | None = None,
        hot: Collection[str] = (),
    ) -> None:
        """Make these globals thread-local."""
        slots = slots | {name: slot for name, slot in (if_present or {}).items() if self.has(name)}
        if not slots:
            raise NotNeeded("this torch has no such state")
        isolate(self.source, slots, self.on_undo, hot)

    def provide(self, **helpers: object) -> None:
        """Add the names that templates use. They outlast an undo, for calls under way."""
        vars(self.module).update({f"_fxtl_{name}": value for name, value in helpers.items()})

    def edit(self, function: str, edit: Edit, **helpers: object) -> None:
        """Edit the function at this path, and the closures that it has made so far."""
        path = function.split(".")
        self.get(function)
        candidates = [f for f in self.source.functions if f.__code__.co_name == path[-1]]
        roots = [f for f in candidates if f.__qualname__ == function]
        if not roots:
            raise Unfamiliar(f"{function} is not a function of its own")
        self._edit(roots, edit, function, helpers)

    def edit_naming(self, name: str, edit: Edit, **helpers: object) -> None:
        """Edit every function that uses this name or attribute."""
        self._edit(self.source.naming({name}), edit, f"the code that uses {name}", helpers)

    def _edit(
        self, roots: list[FunctionType], edit: Edit, what: str, helpers: dict[str, object]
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
            for f in self.source.functions
            if (f.__code__.co_name, f.__code__.co_firstlineno) in inner and f not in roots
        ]
        changed = False
        for function in roots + closures:
            if undo := edit_in_place(function, self.source, edit):
                self.on_undo(undo)
                changed = True
        if not changed:
            raise Unfamiliar(f"{what} has changed shape")

    def replace(self, path: str, wrap: Callable[[Any], Any]) -> None:
        """Rebind the attribute at this path to `wrap(what it is now)`."""
        parent, _, name = path.rpartition(".")
        owner, old = self.get(parent) if parent else self.module, self.get(path)
        setattr(owner, name, wrap(old))
        self.on_undo(lambda: setattr(owner, name, old))

    def reroute_context(self, name: str, generator: Callable[..., Iterator[object]]) -> None:
        """Give a @contextmanager function another generator, for those who imported it too."""
        helper = self.get(name)
        if helper.__code__.co_freevars != ("func",):
            raise Unfamiliar(f"{name} is not a plain context manager")
        cell = helper.__closure__[0]
        self.on_undo(partial(setattr, cell, "cell_contents", cell.cell_contents))
        cell.cell_contents = generator
