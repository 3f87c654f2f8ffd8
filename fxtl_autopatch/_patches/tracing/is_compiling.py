"""The flags behind torch.compiler.is_compiling() and is_exporting().

Libraries branch on them. While they are true for everyone, optimizers take their tracing paths on
real tensors, and transformers collects hidden states in a store that all requests share.
"""

from ..._rewrite.target import Target
from ..._state.slots import Slot


def apply(target: Target) -> None:
    target.unless_fixed("_session_flags")
    names = ("_is_compiling_flag", "_is_exporting_flag", "_is_non_strict_tracing_flag")
    target.isolate(
        {name: Slot(False) for name in names},
        since={"_is_exporting_flag": (2, 8), "_is_non_strict_tracing_flag": (2, 12)},
        quick_in=("is_compiling", "is_exporting"),  # Dynamo folds both to constants
    )
