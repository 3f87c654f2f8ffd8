"""Steps for the patches that only list names. Each function here returns one."""

from collections.abc import Collection
from typing import Any

from fxtl_autopatch._rewrite.edits import locked, substitute, within
from fxtl_autopatch._rewrite.target import Target, Version
from fxtl_autopatch._state.blocks import TemporarySwitch, leaving
from fxtl_autopatch._state.locks import Lock
from fxtl_autopatch._state.slots import MutableSlot, Slot
from fxtl_autopatch._steps.patch import Step
from fxtl_autopatch._steps.user_blocks import enter, isolate_with_generator


def per_thread(
    names: dict[str, tuple[Any, Version]], *, fixed_by: str = "", quick_in: Collection[str] = ()
) -> Step:
    """Globals, each with its usual value (or the name of that) and the first torch to have it."""

    def step(target: Target) -> None:
        target.unless_fixed(fixed_by)
        slots = {
            name: Slot(target.get(usual) if type(usual) is str else usual)
            for name, (usual, since) in names.items()
            if target.has_feature(name, since)
        }
        target.isolate(slots, quick_in=quick_in)

    return step


def block_of_generators(**names: str) -> Step:
    """@contextmanager functions, each with the global that it sets and restores."""

    def step(target: Target) -> None:
        for generator, name in names.items():
            isolate_with_generator(target, [name], generator)

    return step


def block_of_class(name: str, manager: str, since: Version) -> tuple[Step, Step]:
    """A global, and the context manager in another module that sets and restores it."""
    switch = TemporarySwitch()

    def isolate(target: Target) -> None:
        target.only_with(name, since)
        target.isolate({name: switch})

    def make_blocks(target: Target) -> None:
        target.only_from(since, name)
        target.provide(enter=enter, leaving=leaving, **{manager: switch})
        target.edit(f"{manager}.__enter__", within(f"_fxtl_enter(self, _fxtl_{manager})"))
        target.edit(f"{manager}.__exit__", within("_fxtl_leaving(self)"))

    return isolate, make_blocks


def in_turns(lock: Lock, *functions: str) -> Step:
    """Functions that one thread at a time may be in."""

    def step(target: Target) -> None:
        for function in functions:
            target.edit(function, locked("_fxtl_turns"), turns=lock)

    return step


def own_attribute(name: str, slot: MutableSlot) -> Step:
    """A container that all threads reach as `self.name`."""
    edit = substitute(f"self.{name}", by=f"_fxtl_{name}.get()")
    return lambda target: target.edit_naming(name, edit, **{name: slot})
