"""`status`: is this environment protected, and if not, why not?"""

import importlib
import json
import platform
import warnings
from collections import Counter
from typing import Any

import fxtl_autopatch

from .._patches import AREAS, PATCHES
from .._runtime.report import why_off
from .environment import find_pth, package_version, why_not_loaded
from .text import show

_STILL_SHARED = (
    "Python's and NumPy's global generators; plain settings, such as set_num_threads; the kernel "
    "that an open sdpa_kernel() or flags() block has chosen; your own objects."
)


def _import_torch() -> tuple[str, str] | None:
    try:
        importlib.import_module("torch")
        if not why_off():
            importlib.import_module("fxtl_autopatch._runtime.apply").import_targets(libraries=True)
    except fxtl_autopatch.PatchError:
        pass  # each patch tells its own story
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "torch":
            return "torch is not installed", "pip install torch"
        return f"torch cannot be imported: {error}", "repair or reinstall torch"
    return None


def _by_area(names: list[str], patches: dict[str, dict[str, str]]) -> str:
    """These patches, with an area's name in place of all of its own."""
    rest = {PATCHES[name].area for name in patches if name not in names}
    words = (name if PATCHES[name].area in rest else PATCHES[name].area for name in names)
    return ", ".join(dict.fromkeys(words))


def _patch_problems(patches: dict[str, dict[str, str]]) -> list[tuple[str, str]]:
    problems = []
    if disabled := [name for name, patch in patches.items() if patch["state"] == "disabled"]:
        problems.append(
            (f"FXTL_DISABLE turns off {_by_area(disabled, patches)}", "unset FXTL_DISABLE")
        )
    if failed := [name for name, patch in patches.items() if patch["state"] == "failed"]:
        cure = "see the reasons below; upgrade fxtl-autopatch, or use a torch that it supports"
        problems.append((f"these patches cannot apply: {', '.join(failed)}", cure))
    if pending := [name for name, patch in patches.items() if patch["state"] == "pending"]:
        cause = f"modules were imported past the finder, leaving out {', '.join(pending)}"
        problems.append((cause, "call fxtl_autopatch.install() after the other import hook"))
    return problems


def gather() -> dict[str, Any]:
    pth = find_pth()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fxtl_autopatch: patch")  # they are all listed anyway
        problems = [problem for problem in (why_not_loaded(pth), _import_torch()) if problem]
    patches = fxtl_autopatch.status()
    problems = problems or _patch_problems(patches)
    return {
        "protected": not problems,
        "python": platform.python_version(),
        "torch": package_version("torch"),
        "fxtl_autopatch": package_version("fxtl-autopatch"),
        "pth": {"path": pth and str(pth), "ran": fxtl_autopatch._pth_ran},
        "patches": patches,
        "problems": [{"cause": cause, "cure": cure} for cause, cure in problems],
        "opt_in": {
            name: {"enabled": name in patches, "prevents": patch.prevents}
            for name, patch in PATCHES.items()
            if patch.opt_in
        },
    }


def _areas(patches: dict[str, dict[str, str]]) -> None:
    for area in AREAS:
        states = Counter(p["state"] for name, p in patches.items() if PATCHES[name].area == area)
        counts = [f"{count} {state.replace('_', ' ')}" for state, count in sorted(states.items())]
        show(area, ", ".join(counts), 13)


def _each_patch(patches: dict[str, dict[str, str]]) -> None:
    for name, patch in patches.items():
        show(f"{name:22}{patch['state'].replace('_', ' ')}", patch["prevents"], 35)
        if patch["reason"]:
            show("", f"({patch['reason']})", 35)


def _has_unfit_library(name: str) -> bool:
    from .._runtime import apply, report

    return not report.why_off() and bool(apply.unfit_libraries[name])


def main(*, as_json: bool, verbose: bool = False) -> int:
    report = gather()
    if as_json:
        print(json.dumps(report, indent=2))
        return int(not report["protected"])
    print("Protected." if report["protected"] else "NOT protected.")
    for problem in report["problems"]:
        show("Cause:", problem["cause"], 7)
        show("Cure:", problem["cure"], 7)
    names = ("python", "torch", "fxtl_autopatch")
    pth, patches = report["pth"], report["patches"]
    installed = "installed" if pth["path"] else "not installed"
    facts = ", ".join(f"{name} {report[name] or 'not installed'}" for name in names)
    show("", f"{facts}; .pth {installed}, {'ran' if pth['ran'] else 'did not run'}", 0)
    print()
    _areas(patches)
    misfits = {
        name: patch
        for name, patch in patches.items()
        if patch["state"] == "failed" or _has_unfit_library(name)
    }
    if shown := patches if verbose else misfits:
        print(f"\n{'PATCH':22}{'STATE':13}PREVENTS")
        _each_patch(shown)
    for name, patch in report["opt_in"].items() if verbose else ():
        if not patch["enabled"]:
            show(f"{name:22}off", f"{patch['prevents']} (opt-in, with FXTL_ENABLE)", 35)
    print()
    show("Still shared:", _STILL_SHARED, 14)
    if not verbose:
        print("`fxtl-autopatch status --verbose` lists each patch.")
    return int(not report["protected"])
