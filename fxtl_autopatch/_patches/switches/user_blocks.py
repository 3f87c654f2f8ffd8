"""Turns a context manager that sets and restores a global into one that opens a block."""

from ..._rewrite.edits import surround, within, wrap_body
from ..._rewrite.target import Target
from ..._state.blocks import Entry, Switch, TemporarySwitch, leaving

# Dynamo, where it traces the generator, is to see only torch's code.
_IN_BLOCKS = """
_fxtl_blocks = []
try:
    if not torch.compiler.is_dynamo_compiling():
        _fxtl_blocks = [switch.open(by_user=True) for switch in _fxtl_{generator}]
    BODY
finally:
    for _fxtl_block in _fxtl_blocks:
        _fxtl_block.close()
"""
_RESUME = """
try:
    BODY
finally:
    for _fxtl_block in _fxtl_blocks:
        _fxtl_block.resume()
"""


def make_blocks(target: Target, manager: str, switch: Switch) -> None:
    """For a class."""
    target.provide(Entry=Entry, leaving=leaving, **{manager: switch})
    entry = f"_fxtl_Entry(self, [_fxtl_{manager}], by_user=True)"
    target.edit(f"{manager}.__enter__", within(entry))
    target.edit(f"{manager}.__exit__", within("_fxtl_leaving(self)"))


def isolate_with_generator(target: Target, names: list[str], generator: str) -> None:
    """For globals, and the @contextmanager function in the same module that sets them."""
    switches = {name: TemporarySwitch() for name in names}
    target.isolate(switches)
    target.get("torch")
    target.provide(**{generator: list(switches.values())})
    in_blocks = wrap_body(_IN_BLOCKS.format(generator=generator))
    target.edit(generator, surround("yield", by=_RESUME), in_blocks)
