"""One thread's compiled call gives another a stale result or a wrong gradient. Each call sets two
switches, which are process-wide in C++ before torch 2.15.

With one thread's `skip_guard_eval_unsafe`, another's call runs a stale graph. With its
`fullgraph=True`, another's runs eagerly after a graph break, and a recompute then saves other
tensors than its forward. A right result needs neither switch. Now `skip_guard_eval_unsafe` and the
switch behind `fullgraph=True` stay off from the moment that a second thread calls compiled code.
"""

import copy
from typing import Any

from fxtl_autopatch._rewrite.edits import wrap_body
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state.threads import get_ident, this_thread

PATCH = Patch("fullgraph=True or skipped guards reaching other calls", needs=())

_SETTERS = ("set_fullgraph_compiled_frame_count", "set_eval_frame_override")
_ONE_CALLER_ONLY = """
if _fxtl_callers.several or (_fxtl_callers.first != _fxtl_get_ident() and _fxtl_callers.add()):
    return False
BODY
"""


class _Callers:
    """Finds out whether more than one thread calls compiled code, and then turns both off."""

    def __init__(self, eval_frame: Any) -> None:
        self.names, self.first, self.several = vars(eval_frame), 0, False
        self.stock = {name: self.names[name] for name in _SETTERS if name in self.names}

    def add(self) -> bool:
        """Note this thread. Returns whether it is not the only one."""
        if this_thread() is None and self.first:  # autograd's, which works for its caller
            return False
        self.first = self.first or get_ident()
        if self.first != get_ident():
            self._turn_off()
            self.several = True
        return self.several

    def _turn_off(self) -> None:
        """A compiled function can be pickled with the globals that it uses, so what takes the
        place of a setter is one of Python's own functions that does nothing of note."""
        self.names["set_skip_guard_eval_unsafe"](False)
        if count := self.names.get("set_fullgraph_compiled_frame_count"):
            self.names["set_fullgraph_compiled_frame_count"] = abs
            count(-1)
        if override := self.names.get("set_eval_frame_override"):
            self.names["set_eval_frame_override"] = copy.copy
            override(self.names["_EvalFrameOverride"].NONE)


@PATCH.step("torch._dynamo.eval_frame")
def apply(target: Target) -> None:
    target.unless_fixed(target.version >= (2, 15))
    target.only_with("set_skip_guard_eval_unsafe", since=(2, 6))
    target.edit(
        "_is_skip_guard_eval_unsafe_stance",
        wrap_body(_ONE_CALLER_ONLY),
        callers=(callers := _Callers(target.module)),
        get_ident=get_ident,
    )
    target.declare(
        "torch._dynamo.eval_frame: the setter behind fullgraph=True",
        "does nothing once two threads have called compiled code",
        lambda: callers.names.update(callers.stock),
    )
