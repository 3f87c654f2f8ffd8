"""Inductor crashes when two threads are in it.

Its pattern matchers keep the state of a match on themselves, and there is no end to such state. Now
threads take turns at Inductor. The lock is not Dynamo's, so a first backward need not wait for a
trace.
"""

from fxtl_autopatch._rewrite.common_steps import in_turns
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._state.locks import Lock

PATCH = Patch("crashes when several threads call compile_fx")

INDUCTOR = Lock()
PATCH.step("torch._inductor.compile_fx")(in_turns(INDUCTOR, "compile_fx", "compile_fx_inner"))
