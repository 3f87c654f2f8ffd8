"""The flag that says "FX is tracing".

Every compiled call checks it, so while one thread traces (and every compile does, inside), the
others raise "Detected that you are using FX to symbolically trace a dynamo-optimized function".
"""

from .._target import Target
from .._threads import Slot


def apply(target: Target) -> None:
    target.unless_fixed("_is_fx_tracing_tls")
    # Dynamo folds is_fx_tracing() to a constant instead of tracing it, so it can be hot.
    target.isolate({"_is_fx_tracing_flag": Slot(False)}, hot=["_is_fx_tracing_flag"])
