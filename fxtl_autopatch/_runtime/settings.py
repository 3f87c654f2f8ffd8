"""The FXTL_* environment variables, read once, when torch is first imported."""

import atexit
import os
import re
import sys
from collections.abc import Iterable

from .. import _PADDING, _YES, _switched_off
from .._errors import warn
from .._patches import AREAS, PATCHES

_NO = ("", "0", "false", "no", "n", "off")
_VARIABLES = ("DISABLE", "ENABLE", "STRICT", "DEBUG", "RACES", "REPORT")
OPT_IN = [name for name in PATCHES if PATCHES[name].opt_in]


def _text(variable: str) -> str:
    return os.environ.get(variable, "").strip(_PADDING).lower()


def _switch(variable: str, *other_words: str) -> bool:
    word, on = _text(variable), (*other_words, *_YES)
    if word not in on + _NO:
        warn(f"{variable}={word!r} is taken as off. Use {'/'.join(on)} or {'/'.join(_NO[1:])}.")
    return word in on


def _suggestion(word: str, known: Iterable[str], prefix: str = "") -> str:
    from difflib import get_close_matches

    return "".join(f" Did you mean {prefix}{near}?" for near in get_close_matches(word, known, n=1))


def patch_names(text: str) -> list[str]:
    """The words of a list as people type it: `fx-flag; "stance"` as well as `fx_flag,stance`."""
    return re.findall(r"[^\s,;'\"]+", text.lower().replace("-", "_"))


def with_areas(words: list[str]) -> list[str]:
    """An area stands for all of its patches."""
    in_area = {area: [n for n in PATCHES if PATCHES[n].area == area] for area in AREAS}
    return [name for word in words for name in in_area.get(word, [word])]


def no_such_patch(word: str, others: Iterable[str] = ()) -> str:
    suggestion = _suggestion(word, [*AREAS, *PATCHES, *others])
    return f"there is no patch or area called {word!r}.{suggestion}"


def _patches(variable: str) -> frozenset[str]:
    words = [] if _text(variable) in _NO else patch_names(_text(variable))
    if variable == "FXTL_ENABLE":
        # An opt-in patch changes a right program's results, so no area's name turns one on.
        named = [*words, *OPT_IN * ("all" in words)]
        words = [w for w in with_areas(named) if w != "all" and (w in named or w not in OPT_IN)]
    for word in (words := with_areas(words)):
        if word not in PATCHES:
            warn(f"{variable}: {no_such_patch(word)}")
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
            rest = name[len("FXTL_") :].upper()  # the prefix would make every name a near one
            suggestion = _suggestion(rest, _VARIABLES, "FXTL_")
            warn(f"{name} is no setting, and is ignored.{suggestion}")


_check_names()
# A plain FXTL_DISABLE=1 counts at start-up only. By now the finder is there, or nobody reads this.
DISABLED = frozenset() if _switched_off() else _patches("FXTL_DISABLE")
ENABLED = _patches("FXTL_ENABLE") - DISABLED
STRICT = _switch("FXTL_STRICT")
DEBUG = _switch("FXTL_DEBUG")
SUMMARY = _text("FXTL_REPORT") == "summary"
REPORT = _switch("FXTL_REPORT", "summary")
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
