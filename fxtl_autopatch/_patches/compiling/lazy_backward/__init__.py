"""Threads that share a compiled function crash in its first backward. That graph is compiled at its
first use, outside Dynamo's lock.

Threads that share a compiled function all compile it, on one shared shape environment. Now one
thread compiles it, and the others wait and use the result. Warm calls take no lock.
"""

from fxtl_autopatch._rewrite.edits import require, surround, taking, wrap_body
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state.locks import lock_of

PATCH = Patch("a first backward compiling twice, or beside a compile")

# Under the lock, BODY begins with torch's own test of whether the graph has been compiled by now.
_METHOD = f"""
if self.compiled_bw is not None:
    return self.compiled_bw
with {taking("_fxtl_lock_of(self)")}:
    BODY
"""
_INLINE = f"""
if CompiledFunction.compiled_bw is None:
    with {taking("_fxtl_lock_of(CompiledFunction)")}:
        BODY
"""


@PATCH.step("torch._functorch._aot_autograd.runtime_wrappers")
def apply(target: Target) -> None:
    target.provide(lock_of=lock_of)
    if target.has_feature("_AutogradBackwardCompiler", since=(2, 12)):
        edits = require("self.compiled_bw is not None"), wrap_body(_METHOD)
        target.edit("_AutogradBackwardCompiler.get_or_compile", *edits)
    else:
        edit = surround("if CompiledFunction.compiled_bw is None: ...", by=_INLINE)
        target.edit_naming("compiled_bw", edit)
