"""The command line: `python -m fxtl_autopatch`, or `fxtl-autopatch`."""

import argparse
import os
import sys
from collections.abc import Sequence

from . import check, diff, run, status
from .environment import package_version

_SETTINGS = """\
environment variables:
  FXTL_DISABLE=1          turn everything off
  FXTL_DISABLE=name,name  turn off those patches or areas, and what needs them
  FXTL_ENABLE=name,name   turn on those opt-in patches, or `all`
  FXTL_RACES=raise|off    what to do, rather than warn, if a race happens
  FXTL_REPORT=summary|1   at exit, print what was prevented, in words or JSON
  FXTL_STRICT=1           raise at import if a needed patch cannot apply
  FXTL_DEBUG=1            log each decision to stderr
"""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fxtl-autopatch",
        description="Makes PyTorch's tracing and compile state thread-local.",
        epilog=_SETTINGS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    version = f"fxtl-autopatch {package_version('fxtl-autopatch') or '(not installed)'}"
    parser.add_argument("--version", action="version", version=version)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    reports = [
        commands.add_parser(name, help=text, description=text)
        for name, text in (
            ("status", "say whether this environment is protected (the default)"),
            ("check", "race real threads, on stock PyTorch and patched"),
        )
    ]
    for report in (parser, *reports):
        report.add_argument(
            "--json", action="store_true", default=argparse.SUPPRESS, help="print JSON"
        )
    for report in (parser, reports[0]):
        report.add_argument(
            "--verbose", action="store_true", default=argparse.SUPPRESS, help="list each patch"
        )
    reports[1].add_argument(
        "--device", choices=("cpu", "cuda"), default="cpu", help="cuda adds the races on a GPU"
    )
    reports[1].add_argument(
        "--only", nargs="+", default=[], metavar="NAME", help="these patches' races, or these races"
    )
    text = "print every change that the patches have made"
    changes = commands.add_parser("diff", help=text, description=text)
    changes.add_argument("patches", nargs="*", metavar="PATCH", help="only these")
    text = "run a script or module, and its Python children, where no .pth is read"
    usage = "fxtl-autopatch run (script.py | -m module) [argument ...]"
    commands.add_parser("run", help=text, description=text, usage=usage)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    # What follows `run` is the program's, and argparse must not read it.
    if arguments[:1] == ["run"] and arguments[1:2] not in (["-h"], ["--help"]):
        return run.main(arguments[1:])
    try:
        return _report(_parser().parse_args(arguments))
    except BrokenPipeError:  # as in `fxtl-autopatch diff | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


def _report(options: argparse.Namespace) -> int:
    as_json = getattr(options, "json", False)
    if options.command == "diff":
        return diff.main(options.patches)
    if options.command == "check":
        return check.main(as_json=as_json, device=options.device, only=options.only)
    return status.main(as_json=as_json, verbose=getattr(options, "verbose", False))
