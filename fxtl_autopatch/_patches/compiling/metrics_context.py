"""The record of the compile in progress.

A first backward compiles while another thread's forward does, both write to one record, and the
second raises "Metric(s) {'is_forward'} have already been set in the current context".
"""

from ..._rewrite.target import Target
from ..._state.slots import MutableSlot

_SINCE = {"_METRICS_CONTEXT": (2, 6), "_RUNTIME_METRICS_CONTEXT": (2, 8)}


def apply(target: Target) -> None:
    target.unless_fixed("_metrics_context_tls")
    target.only_with("_METRICS_CONTEXT", since=(2, 6))

    def another(name: str) -> MutableSlot:
        kind, on_exit = type(target.get(name)), target.get(f"{name}._on_exit")
        return MutableSlot(lambda: kind(on_exit=on_exit), for_helper=None)

    target.isolate({n: another(n) for n, since in _SINCE.items() if target.has_feature(n, since)})
