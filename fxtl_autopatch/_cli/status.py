"""`status`: is this environment protected, and if not, why not?"""

import importlib
import json
import platform
import warnings
from typing import Any

import fxtl_autopatch

from .._patches import PATCHES
from .._runtime.report import why_off
from .environment import find_pth, package_version, why_not_loaded
from .text import show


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


def _patch_problems(patches: dict[str, dict[str, str]]) -> list[tuple[str, str]]:
    problems = []
    if disabled := [name for name, patch in patches.items() if patch["state"] == "disabled"]:
        problems.append((f"FXTL_DISABLE turns off {', '.join(disabled)}", "unset FXTL_DISABLE"))
    if failed := [name for name, patch in patches.items() if patch["state"] == "failed"]:
        cure = "see the reasons above; upgrade fxtl-autopatch, or use a torch that it supports"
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


def main(*, as_json: bool) -> int:
    report = gather()
    if as_json:
        print(json.dumps(report, indent=2))
        return int(not report["protected"])
    for name in ("python", "torch", "fxtl_autopatch"):
        show(name, report[name] or "not installed", 16)
    pth = report["pth"]
    installed = "installed" if pth["path"] else "not installed"
    show(".pth", f"{installed}, {'ran' if pth['ran'] else 'did not run'}", 16)
    print(f"\n{'PATCH':22}{'STATE':13}PREVENTS")
    for name, patch in report["patches"].items():
        show(f"{name:22}{patch['state'].replace('_', ' ')}", patch["prevents"], 35)
        if patch["reason"]:
            show("", f"({patch['reason']})", 35)
    if off := {name: patch for name, patch in report["opt_in"].items() if not patch["enabled"]}:
        print("\nOpt-in, with FXTL_ENABLE=name,name:")
    for name, patch in off.items():
        show(f"{name:22}off", patch["prevents"], 35)
    print("\nProtected." if report["protected"] else "\nNOT protected.")
    for problem in report["problems"]:
        show("Cause:", problem["cause"], 7)
        show("Cure:", problem["cure"], 7)
    return int(not report["protected"])
