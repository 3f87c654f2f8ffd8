"""Ready-made steps for the commonest cures: a value for each thread, and taking turns."""

from collections.abc import Collection
from typing import Any

from .._state.locks import Lock
from .._state.slots import MutableSlot, Slot
from .edits import locked, substitute
from .patch import Step
from .target import Target, Version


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
