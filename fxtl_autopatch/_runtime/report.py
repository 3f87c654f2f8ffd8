"""What `status()`, `report()` and `assert_active()` say."""

import sys
from typing import Any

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


def report() -> dict[str, Any]:
    from .._state import race_log

    patches = {name: _counted(name, patch["state"]) for name, patch in status().items()}
    return {"patches": patches, "races": [dict(race) for race in race_log.seen.values()]}


def _counted(name: str, state: str) -> dict[str, Any]:
    if state != "applied":
        return {"state": state, "prevented": None, "note": "not in force"}
    if not (patch := sys.modules[PATCHES[name].package].PATCH).counts:
        return {"state": state, "prevented": None, "note": "its race leaves no event to count"}
    return {"state": state, "prevented": patch.prevented, "note": ""}


def assert_active(*patches: str) -> None:
    if reason := why_off():
        raise PatchError(f"fxtl_autopatch is not active: {reason}")
    try:
        import torch  # noqa: F401
    except ImportError as error:
        raise PatchError(f"fxtl_autopatch is not active: cannot import torch: {error}") from error
    from . import apply, settings

    apply.import_targets()
    apply.raise_failures()
    named = settings.patch_names(" ".join(patches))
    for name in settings.with_areas(named):
        if name not in named and name not in apply.WANTED:  # it is opt-in, in an area that is named
            continue
        if name not in PATCHES:
            problem = settings.no_such_patch(name)
        elif name in settings.DISABLED or apply.outcome(name)[0] == "disabled":
            problem = (
                f"FXTL_DISABLE turns it off ({apply.outcome(name)[1] or 'it is named there'})."
            )
        elif name not in apply.WANTED:
            problem = f"it is opt-in. Set FXTL_ENABLE={name} before torch is imported."
        elif apply.unfit_libraries[name]:
            reason = apply.outcome(name)[1]
            problem = f"{reason}. Upgrade fxtl_autopatch, or go back to the library you had."
        else:
            continue
        raise PatchError(f"fxtl_autopatch: {name} is not active: {problem}")
