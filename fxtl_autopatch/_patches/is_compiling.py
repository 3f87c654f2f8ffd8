"""The flags behind torch.compiler.is_compiling() and is_exporting().

Libraries branch on them. While they are true for everyone, optimizers take their tracing paths on
real tensors, and transformers collects hidden states in a store that all requests share.
"""

from .._target import Target
from .._threads import Slot


def apply(target: Target) -> None:
    target.unless_fixed("_session_flags")
    target.only_with("is_compiling")
    target.isolate(
        {"_is_compiling_flag": Slot(False)},
        if_present={"_is_exporting_flag": Slot(False), "_is_non_strict_tracing_flag": Slot(False)},
        hot=["_is_compiling_flag", "_is_exporting_flag"],  # Dynamo folds both to constants
    )
