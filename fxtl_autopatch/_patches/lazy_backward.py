"""The backward graph, which is compiled at its first use, outside Dynamo's lock.

Threads that share a compiled function all compile it, on one shared shape environment, beside
whatever else is being compiled. Now they queue and look again. Warm calls take no lock.
"""

from .._edits import surround, together, wrap_body
from .._target import Target
from ._compile_lock import compile_lock

# In both, the original test for a finished compile is the second look.
_METHOD = """
if self.compiled_bw is not None:
    return self.compiled_bw
with _fxtl_compile_lock():
    BODY
"""
_INLINE = """
if CompiledFunction.compiled_bw is None:
    with _fxtl_compile_lock():
        BODY
"""


def apply(target: Target) -> None:
    if target.has("_AutogradBackwardCompiler"):
        edit = surround(r"if self\.compiled_bw is not None:", "BODY")
        name = "_AutogradBackwardCompiler.get_or_compile"
        target.edit(name, together(edit, wrap_body(_METHOD)), compile_lock=compile_lock)
    else:
        edit = surround(r"if CompiledFunction\.compiled_bw is None:", _INLINE)
        target.edit_naming("compiled_bw", edit, compile_lock=compile_lock)
