"""What a patch can raise, and how users hear of it."""

import warnings


class PatchWarning(RuntimeWarning):
    """A patch was left out, or a setting was not understood."""


class PatchError(RuntimeError):
    """Protection was demanded (`FXTL_STRICT=1`, `assert_active()`) and cannot be given."""


class NotNeeded(Exception):
    """This torch has fixed the hazard, or lacks the feature that has it."""


class Unfamiliar(Exception):
    """The code is not in a shape that we know how to change."""


def warn(message: str) -> None:
    message = f"fxtl_autopatch: {message}"
    try:
        warnings.warn(message, PatchWarning, stacklevel=1)
    except PatchWarning:  # `-W error` must not turn our trouble into a failed `import torch`
        warnings.showwarning(message, PatchWarning, __file__, 0)


PatchWarning.__module__ = PatchError.__module__ = "fxtl_autopatch"
