"""torch.jit.script compiles into one unit for the whole process, and shares types between models.

A second thread finds a type whose methods are half compiled, and so do all later ones. Threads now
take turns.
"""

from functools import partial

from ..._rewrite.edits import locked
from ..._rewrite.target import Target
from ..._state.locks import Lock

_lock = Lock()


def _in_turns(function: str, target: Target) -> None:
    target.edit(function, locked("_fxtl_scripting"), scripting=_lock)
    target.count(_lock)


script = partial(_in_turns, "script")
modules = partial(_in_turns, "create_script_module")
