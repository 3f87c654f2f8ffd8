"""What `FXTL_REPORT` prints when a process ends."""

import atexit
import functools
import json
import multiprocessing.util
import os
import sys

from . import report, settings

_NOT_IN_FORCE = ("failed", "disabled", "stands_aside")
_UNSEEN = """\
  This is no proof of a right result. Most patches prevent their race without seeing it, and
  these races are neither prevented nor seen: on your own objects, on plain settings, on Python's
  and NumPy's generators, in libraries that have no patch, and the others in docs/limits.md."""


@functools.cache  # once in each process, for a child may run both kinds of handler
def _show(process: int) -> None:
    text = _summary() if settings.SUMMARY else json.dumps(report.report(), indent=2)
    print(f"fxtl_autopatch[{process}]: {text}", file=sys.stderr)


def _summary() -> str:
    found, patches = report.report(), report.status()
    counts = {name: patch["prevented"] for name, patch in found["patches"].items()}
    prevented = [
        f"{patches[name]['prevents']} ({name}, counted {count:,})"
        for name, count in counts.items()
        if count
    ]
    seen = [f"{race['kind']} at {race['where']}. {race['cure']}" for race in found["races"]]
    off = [f"{name} ({p['reason']})" for name, p in patches.items() if p["state"] in _NOT_IN_FORCE]
    lines = ["what happened in this process"]
    for title, items, otherwise in (
        ("Prevented", prevented, "nothing that was counted"),
        ("Seen and not prevented", seen, "nothing"),
        ("Patches that were not in force", off, "none"),
    ):
        lines.append(f"  {title}:{'' if items else ' ' + otherwise}")
        lines += (f"    - {item}" for item in items)
    return "\n".join([*lines, _UNSEEN])


def _at_exit() -> None:
    _show(os.getpid())


def _in_child(_: object = None) -> None:
    """A child of multiprocessing may skip `atexit`, and forgets its parent's finalizers."""
    multiprocessing.util.Finalize(None, _at_exit, exitpriority=0)


@functools.cache
def register() -> None:
    atexit.register(_at_exit)
    _in_child()
    multiprocessing.util.register_after_fork(settings, _in_child)
