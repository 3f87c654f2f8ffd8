"""Other threads get export's own `max`, `min` and `math.pow`, which it puts in because they trace
better.

Other threads get different results from them, and overlapping exports leave the replacements in for
good. Now only the exporting thread reaches them. A warm function that calls `max` or `min` is still
compiled once more, since its guard sees that the name has changed.
"""

import builtins
import sys

from fxtl_autopatch._rewrite.edits import prologue, substitute
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state.namespaces import BUILTINS, MATH, behind

PATCH = Patch("export replacing max, min and math.pow for everyone")


@PATCH.step("torch._export.non_strict_utils")
def apply(target: Target) -> None:
    target.only_with("_override_builtin_ops", since=(2, 8))
    target.edit(
        "_override_builtin_ops",
        substitute("builtins", by="_fxtl_builtins"),
        substitute("math", by="_fxtl_math"),
        prologue("_fxtl_prepare_dynamo()"),
        builtins=BUILTINS,
        math=MATH,
        prepare_dynamo=_prepare_dynamo,
    )
    for name in ("builtins.max", "builtins.min"):
        target.declare(name, "is a dispatching function while a non-strict export runs")
    target.declare(
        "torch._dynamo.variables", "is given Python's own max and min as an export begins"
    )
    target.declare("math.__class__", "has a property for each function while an export runs")


@PATCH.step("torch._dynamo.variables.builder")
def see_through(target: Target) -> None:
    """Dynamo is to trace the function that the thread would call, and never the dispatcher."""
    target.only_from((2, 7), "_override_builtin_ops")
    target.edit("VariableBuilder.__call__", prologue("value = _fxtl_behind(value)"), behind=behind)


def _prepare_dynamo() -> None:
    """Dynamo tells `max` from `min` by identity, so it must go on knowing the real ones."""
    real = {name: getattr(builtins, name) for name in ("max", "min")}
    if all(type(function) is type(len) for function in real.values()):
        for name in ("builtin", "lazy"):
            vars(sys.modules[f"torch._dynamo.variables.{name}"]).update(real)
        sys.modules["torch._dynamo.trace_rules"].is_builtin_callable(max)  # fills a table
