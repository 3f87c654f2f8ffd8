"""What a patch can raise, and how users hear of it."""

import warnings


class PatchWarning(RuntimeWarning):
    """A patch was left out or does not cover a call, or a setting was not understood."""


class RaceWarning(RuntimeWarning):
    """A race that is not fixed has happened."""


class PatchError(RuntimeError):
    """Protection was demanded (`FXTL_STRICT=1`, `assert_active()`) and cannot be given."""


class NotNeeded(Exception):
    """This torch has fixed the hazard, or lacks the feature that has it."""


class Unfamiliar(Exception):
    """The code is not in a shape that we know how to change."""


def warn(message: str, kind: type[Warning] = PatchWarning) -> None:
    message = f"fxtl_autopatch: {message}"
    try:
        warnings.warn(message, kind, stacklevel=1)
    except kind:  # `-W error` must not make this package fail a program that runs on stock
        warnings.showwarning(message, kind, __file__, 0)


PatchWarning.__module__ = PatchError.__module__ = RaceWarning.__module__ = "fxtl_autopatch"
