"""The flag that says "FX is tracing".

Every compiled call checks it, so while one thread traces (and every compile does, inside), the
others raise "Detected that you are using FX to symbolically trace a dynamo-optimized function".
"""

from ..._rewrite.target import Target
from ..._state.slots import Slot


def apply(target: Target) -> None:
    target.unless_fixed("_is_fx_tracing_tls")
    # Dynamo folds these to constants instead of tracing them.
    readers = ("is_fx_tracing", "is_fx_symbolic_tracing")
    target.isolate({"_is_fx_tracing_flag": Slot(False)}, quick_in=readers)
