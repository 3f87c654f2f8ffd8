"""The FXTL_* environment variables, read once, when torch is first imported."""

import os
import sys

from . import _YES
from ._errors import warn
from ._patches import PATCHES

_NO = ("", "0", "false", "no", "off")


def _switch(variable: str) -> bool:
    word = os.environ.get(variable, "").strip().lower()
    if word not in _YES + _NO:
        warn(f"{variable}={word!r} is taken as off. Use {'/'.join(_YES)} or {'/'.join(_NO[1:])}.")
    return word in _YES


def _disabled() -> frozenset[str]:
    words = "".join(os.environ.get("FXTL_DISABLE", "").lower().split()).split(",")
    if len(words) == 1 and words[0] in _YES + _NO:
        return frozenset()
    if unknown := [word for word in words if word and word not in PATCHES]:
        warn(
            f"FXTL_DISABLE names no such patch: {', '.join(unknown)}. "
            f"The patches are: {', '.join(PATCHES)}."
        )
    return frozenset(words).intersection(PATCHES)


DISABLED = _disabled()
STRICT = _switch("FXTL_STRICT")
DEBUG = _switch("FXTL_DEBUG")


def debug(message: str) -> None:
    if DEBUG and sys.stderr is not None:
        print(f"fxtl_autopatch[{os.getpid()}]: {message}", file=sys.stderr)
