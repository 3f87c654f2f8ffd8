"""What `status()` and `assert_active()` say."""

import sys

from .. import _Finder, _switched_off
from .._errors import PatchError
from .._patches import PATCHES


def why_off() -> str:
    """Why the finder is not there, or "" if it is."""
    if _Finder in sys.meta_path:
        return ""
    if _switched_off():
        return "FXTL_DISABLE is set"
    return "the import hook is not installed: no .pth ran, and install() was not called"


def status() -> dict[str, dict[str, str]]:
    if reason := why_off():
        outcomes = {name: ("disabled", reason) for name in PATCHES if not PATCHES[name].opt_in}
    else:
        from . import apply

        try:
            apply.catch_up()
        except PatchError:
            pass  # strict mode's error; the outcomes tell the same
        outcomes = {name: apply.outcome(name) for name in apply.WANTED}
    return {
        name: {"state": state, "reason": reason, "prevents": PATCHES[name].prevents}
        for name, (state, reason) in outcomes.items()
    }


def assert_active() -> None:
    if reason := why_off():
        raise PatchError(f"fxtl_autopatch is not active: {reason}")
    try:
        import torch  # noqa: F401
    except ImportError as error:
        raise PatchError(f"fxtl_autopatch is not active: cannot import torch: {error}") from error
    from . import apply

    apply.import_targets()
    apply.raise_failures()
