"""A context manager that sets and restores a global changes it for every thread. These steps turn
it into one that opens a block.
"""

from .._rewrite.edits import surround, wrap_body
from .._rewrite.target import Target
from .._state.blocks import Block, Entry, Switch, TemporarySwitch
from .._state.callers import called_by_user, calling_module

# Dynamo, where it traces the generator, is to see only torch's code.
_IN_BLOCKS = """
_fxtl_blocks = []
try:
    if not torch.compiler.is_dynamo_compiling():
        _fxtl_blocks = _fxtl_open_all(_fxtl_{generator})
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


def _by_user() -> bool:
    """Looks past the context manager's own module, and torch's wrappers of a decorated function."""
    return called_by_user(calling_module(), "torch.utils._contextlib")


def enter(manager: object, switch: Switch) -> Entry:
    return Entry(manager, [switch], by_user=_by_user())


def _open_all(switches: list[Switch]) -> list[Block]:
    by_user = _by_user()
    return [switch.open(by_user=by_user) for switch in switches]


def isolate_with_generator(target: Target, names: list[str], generator: str) -> None:
    """For globals, and the @contextmanager function in the same module that sets them."""
    switches = {name: TemporarySwitch() for name in names}
    target.isolate(switches)
    target.get("torch")
    target.provide(open_all=_open_all, **{generator: list(switches.values())})
    in_blocks = wrap_body(_IN_BLOCKS.format(generator=generator))
    target.edit(generator, surround("yield", by=_RESUME), in_blocks)
