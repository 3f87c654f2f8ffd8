"""The record of the compile in progress.

A first backward compiles while another thread's forward does, both write to one record, and the
second raises "Metric(s) {'is_forward'} have already been set in the current context".
"""

from .._target import Target
from .._threads import Fresh


def apply(target: Target) -> None:
    target.unless_fixed("_metrics_context_tls")
    target.only_with("MetricsContext")

    def another(name: str) -> Fresh:
        kind, on_exit = type(target.get(name)), target.get(f"{name}._on_exit")
        kind(on_exit=on_exit)  # if that cannot work, fail now and not in some thread later
        return Fresh(lambda: kind(on_exit=on_exit))

    names = ["_METRICS_CONTEXT", *filter(target.has, ["_RUNTIME_METRICS_CONTEXT"])]
    target.isolate({name: another(name) for name in names})
