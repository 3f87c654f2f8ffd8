"""`run`: start a program with the hook where Python reads no `.pth`."""

import os
import runpy
import subprocess
import sys

from .. import install

_USAGE = "usage: fxtl-autopatch run (script.py | -m module) [argument ...]"


def main(arguments: list[str]) -> int:
    if not arguments or arguments == ["-m"] or (arguments[0][:1] == "-" and arguments[0] != "-m"):
        print(f"{_USAGE}\nfxtl-autopatch run: error: name a script or a module", file=sys.stderr)
        return 2
    # Children inherit the variable, and find a sitecustomize there that installs the hook.
    boot = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")
    inherited = os.environ.get("PYTHONPATH", "")
    if boot not in inherited.split(os.pathsep):
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [boot, inherited]))
    if os.name == "posix" and not sys.flags.no_site and not sys.flags.ignore_environment:
        # The program takes over this process, so signals and its exit status are its own.
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        if getattr(sys.stdout, "write_through", False):
            flags.append("-u")
        os.execv(sys.executable, [sys.executable, *flags, *arguments])
    _run_in_this_process(arguments)
    return 0


def _run_in_this_process(arguments: list[str]) -> None:
    """For -S, -I and -E, under which a new interpreter would not see the sitecustomize."""
    install()
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        return
    if not os.path.exists(arguments[0]):
        print(f"fxtl-autopatch run: can't open file {arguments[0]!r}", file=sys.stderr)
        raise SystemExit(2)
    sys.argv = arguments
    if not sys.flags.isolated:
        sys.path.insert(0, os.path.dirname(os.path.abspath(arguments[0])))
    runpy.run_path(arguments[0], run_name="__main__")
