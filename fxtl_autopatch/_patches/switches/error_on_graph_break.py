"""The switch behind `with torch._dynamo.error_on_graph_break(...)`.

Shared, it turns other threads' graph breaks into errors, and it can stick.
"""

from ..._rewrite.target import Target
from ..._state.blocks import TemporarySwitch
from .user_blocks import make_blocks

_switch = TemporarySwitch()


def apply(target: Target) -> None:
    target.only_with("_error_on_graph_break", since=(2, 9))
    target.isolate({"_error_on_graph_break": _switch})


def blocks(target: Target) -> None:
    target.only_with("ErrorOnGraphBreakDecoratorContextManager", since=(2, 9))
    make_blocks(target, "ErrorOnGraphBreakDecoratorContextManager", _switch)
