"""The backward graph, which is compiled at its first use, outside Dynamo's lock.

Threads that share a compiled function all compile it, on one shared shape environment. Now they
queue at that graph and look again. Warm calls take no lock.
"""

from ..._rewrite.edits import require, surround, wrap_body
from ..._rewrite.target import Target
from ..._state.slots import Tally
from ..._torch.compile_locks import turn_at

# In both, the original test for a finished compile is the second look.
_METHOD = """
if self.compiled_bw is not None:
    return self.compiled_bw
with _fxtl_turn_at(self, _fxtl_waits):
    BODY
"""
_INLINE = """
if CompiledFunction.compiled_bw is None:
    with _fxtl_turn_at(CompiledFunction, _fxtl_waits):
        BODY
"""


def apply(target: Target) -> None:
    target.provide(turn_at=turn_at, waits=(waits := Tally()))
    if target.has_feature("_AutogradBackwardCompiler", since=(2, 12)):
        edits = require("self.compiled_bw is not None"), wrap_body(_METHOD)
        target.edit("_AutogradBackwardCompiler.get_or_compile", *edits)
    else:
        edit = surround("if CompiledFunction.compiled_bw is None: ...", by=_INLINE)
        target.edit_naming("compiled_bw", edit)
    target.count(waits)
