"""The switch behind `with torch._dynamo.error_on_graph_break(...)`.

Shared, it turns other threads' graph breaks into errors, and it can stick.
"""

from .._target import Target
from .._threads import Slot


def apply(target: Target) -> None:
    target.only_with("error_on_graph_break")
    target.isolate({"_error_on_graph_break": Slot(False)})
