"""The FXTL_* environment variables, read once, when torch is first imported."""

import atexit
import os
import re
import sys

from .. import _PADDING, _YES
from .._errors import warn
from .._patches import PATCHES

_NO = ("", "0", "false", "no", "off")
_VARIABLES = ("DISABLE", "ENABLE", "STRICT", "DEBUG", "RACES", "REPORT")
OPT_IN = [name for name in PATCHES if PATCHES[name].opt_in]


def _text(variable: str) -> str:
    return os.environ.get(variable, "").strip(_PADDING).lower()


def _switch(variable: str) -> bool:
    word = _text(variable)
    if word not in _YES + _NO:
        warn(f"{variable}={word!r} is taken as off. Use {'/'.join(_YES)} or {'/'.join(_NO[1:])}.")
    return word in _YES


def patch_names(text: str) -> list[str]:
    """The words of a list as people type it: `fx-flag; "stance"` as well as `fx_flag,stance`."""
    return re.findall(r"[^\s,;'\"]+", text.lower().replace("-", "_"))


def _patches(variable: str) -> frozenset[str]:
    words = [] if _text(variable) in _NO else patch_names(_text(variable))
    if "all" in words and variable == "FXTL_ENABLE":
        words = [*OPT_IN, *(word for word in words if word != "all")]
    if unknown := [word for word in words if word not in PATCHES]:
        warn(
            f"{variable} names no such patch: {', '.join(unknown)}. "
            f"The patches are: {', '.join(PATCHES)}."
        )
    return frozenset(words).intersection(PATCHES)


def _races() -> str:
    word = _text("FXTL_RACES")
    if word not in ("warn", "raise", *_YES, *_NO):
        warn(f"FXTL_RACES={word!r} is taken as warn. Use warn, raise or off.")
    return "off" if word in _NO[1:] else "raise" if word == "raise" else "warn"


def _check_names() -> None:
    known = [f"FXTL_{name}" for name in _VARIABLES]
    for name in os.environ:
        # FXTL_ENVIRONMENTS belongs to the project's own CI scripts.
        if name.upper().startswith("FXTL_") and name not in (*known, "FXTL_ENVIRONMENTS"):
            from difflib import get_close_matches

            (nearest,) = get_close_matches(name.upper(), known, n=1, cutoff=0)
            warn(f"{name} is no setting, and is ignored. Did you mean {nearest}?")


_check_names()
# A plain FXTL_DISABLE=1 counts at start-up only. By now the finder is there, or nobody reads this.
DISABLED = frozenset() if _text("FXTL_DISABLE") in _YES else _patches("FXTL_DISABLE")
ENABLED = _patches("FXTL_ENABLE") - DISABLED
STRICT = _switch("FXTL_STRICT")
DEBUG = _switch("FXTL_DEBUG")
SUMMARY = _text("FXTL_REPORT") == "summary"
REPORT = SUMMARY or _switch("FXTL_REPORT")
RACES = _races()


def _name_late_settings() -> None:
    """The program may be setting it for a child process, so this cannot be an error."""
    words = patch_names(_text("FXTL_ENABLE"))
    if late := [
        n for n in OPT_IN if (n in words or "all" in words) and n not in ENABLED | DISABLED
    ]:
        warn(
            f"FXTL_ENABLE was set after `import torch`, too late to turn on {', '.join(late)} in "
            "this process. Set it before that import."
        )


atexit.register(_name_late_settings)


def debug(message: str) -> None:
    if DEBUG and sys.stderr is not None:
        print(f"fxtl_autopatch[{os.getpid()}]: {message}", file=sys.stderr)
