"""For a global that a context manager's class sets and restores from another module."""

from fxtl_autopatch._context_managers.blocks import enter
from fxtl_autopatch._rewrite.edits import within
from fxtl_autopatch._rewrite.patch import Step
from fxtl_autopatch._rewrite.target import Target, Version
from fxtl_autopatch._state.blocks import TemporarySwitch, leaving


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
