"""A first backward fails beside another thread's compile, for there is one record of the compile in
progress.

A first backward compiles while another thread's forward does, both write to one record, and the
second raises "Metric(s) {'is_forward'} have already been set in the current context". Now each
thread has its own record of the compile in progress.
"""

from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state.slots import MutableSlot

PATCH = Patch("\"Metric(s) {'is_forward'} have already been set\"")

_SINCE = {"_METRICS_CONTEXT": (2, 6), "_RUNTIME_METRICS_CONTEXT": (2, 8)}


@PATCH.step("torch._dynamo.utils")
def apply(target: Target) -> None:
    target.unless_fixed("_metrics_context_tls")
    target.only_with("_METRICS_CONTEXT", since=(2, 6))

    def another(name: str) -> MutableSlot:
        kind, on_exit = type(target.get(name)), target.get(f"{name}._on_exit")
        return MutableSlot(lambda: kind(on_exit=on_exit), for_helper=None)

    target.isolate({n: another(n) for n, since in _SINCE.items() if target.has_feature(n, since)})
