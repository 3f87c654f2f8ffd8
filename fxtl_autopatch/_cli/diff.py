"""`diff`: what the patches have really done to the installed torch."""

import ast
import difflib
import sys
from collections.abc import Iterator
from types import FunctionType

import fxtl_autopatch

from .._patches import PATCHES
from .._rewrite.recompile import Edit, edited, edits_of
from .._rewrite.source import Source
from .._runtime import report
from .text import show


def _diff(patches: str, function: FunctionType, edits: list[Edit], source: Source) -> Iterator[str]:
    """Both sides come from the syntax tree, so they have no comments and one layout."""
    before, after = (
        ast.unparse(edited(function, source, made)).splitlines() for made in ([], edits)
    )
    name = f"{source.module.__name__}.{function.__qualname__}"
    line = function.__code__.co_firstlineno
    return difflib.unified_diff(before, after, f"{name}:{line}", f"{name} ({patches})", lineterm="")


def main(words: list[str]) -> int:
    if reason := report.why_off():
        print(f"fxtl-autopatch diff: nothing is patched: {reason}", file=sys.stderr)
        return 1
    from .._runtime import apply, settings

    names = settings.with_areas(settings.patch_names(" ".join(words)))
    if unknown := [name for name in names if name not in PATCHES]:
        print(f"fxtl-autopatch diff: {settings.no_such_patch(unknown[0])}", file=sys.stderr)
        return 2
    try:
        fxtl_autopatch.assert_active()
        apply.import_targets(libraries=True)
    except fxtl_autopatch.PatchError as error:
        print(error, file=sys.stderr)
        if "torch" not in sys.modules:
            return 1
    for name in names:
        state, reason = apply.outcome(name) if name in apply.WANTED else ("off", "it is opt-in")
        if state != "applied":
            show("", f"{name} has changed nothing: {state.replace('_', ' ')}, {reason}.", 0)
    targets = [(name, target) for name in names or apply.WANTED for target in apply.applied(name)]
    attributes = [(*change, name) for name, target in targets for change in target.attributes]
    outside = [change for change in attributes if not change[0].startswith("torch.")]
    finder = ("sys.meta_path", "has the finder at its front", "always")
    forks = ("os.register_at_fork", "has handlers that free this package's locks", "always")
    skips = ("torch._dynamo.trace_rules._recompile_re", "skips this package's files too", "always")
    for title, changes in (
        ("Outside torch", [finder, forks] * (not names) + outside),
        ("In torch", [skips] * (not names) + [c for c in attributes if c not in outside]),
    ):
        print(f"# {title}")
        for attribute, what, name in dict.fromkeys(changes):
            print(f"{attribute} {what} ({name})")
        print()
    # Each function is shown once, with the edits of all these patches in the order of their making.
    editors: dict[FunctionType, dict[str, Source]] = {}
    wanted: dict[FunctionType, list[Edit]] = {}
    for name, target in targets:
        for function, edits in target.edits:
            editors.setdefault(function, {})[name] = target.source
            wanted.setdefault(function, []).extend(edits)
    for function, sources in editors.items():
        edits = [edit for edit in edits_of(function) if edit in wanted[function]]
        source = next(iter(sources.values()))
        print(*_diff(", ".join(sources), function, edits + wanted[function], source), "", sep="\n")
    return 0
