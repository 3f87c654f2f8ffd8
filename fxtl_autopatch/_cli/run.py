"""`run`: start a program with the hook where Python reads no `.pth`."""

import builtins
import os
import re
import sys
from importlib.machinery import PathFinder, SourceFileLoader
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from typing import Any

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
        os.execv(sys.executable, [sys.executable, *_interpreter_flags(), *arguments])
    _run_in_this_process(arguments)
    return 0


def _interpreter_flags() -> list[str]:
    flags = sys.orig_argv[1 : -len(sys.argv)]
    if flags and re.fullmatch(r"-(?![WX])[a-zA-Z]*[mc]", flags[-1]):  # as in `-m` or `-um`
        flags[-1] = flags[-1][:-1]
    return [flag for flag in flags if flag != "-"]


def _run_in_this_process(arguments: list[str]) -> None:
    """For -S, -I and -E, under which a new interpreter would not see the sitecustomize.

    runpy would take `__main__` away when the program returns, though its threads may run on.
    """
    install()
    name, spec = arguments[0], None
    # Python has put this command's own folder first, where it would have put the program's.
    own_folders = 0 if sys.flags.isolated or getattr(sys.flags, "safe_path", False) else 1
    if name == "-m":
        name, *arguments = arguments[1:]
        sys.path[:own_folders] = [os.getcwd()] * own_folders
        spec = find_spec(name)
        spec = find_spec(f"{name}.__main__") if spec and spec.submodule_search_locations else spec
        arguments.insert(0, str(spec and spec.origin))
    elif spec := PathFinder.find_spec("__main__", [name]):  # a folder or a zip file
        sys.path[:own_folders] = [name]
    elif os.path.isfile(name):
        spec = spec_from_file_location("__main__", name, loader=SourceFileLoader("__main__", name))
        sys.path[:own_folders] = [os.path.dirname(os.path.realpath(name))] * own_folders
    if spec is None:
        print(f"fxtl-autopatch run: can't open file or module {name!r}", file=sys.stderr)
        raise SystemExit(2)
    main = sys.modules["__main__"] = module_from_spec(spec)
    vars(main).update(__name__="__main__", __builtins__=builtins)
    sys.argv = arguments
    if spec.name == "__main__":  # as for any script; multiprocessing goes by this
        main.__spec__ = None
    loader: Any = spec.loader
    code = compile(loader.get_source(spec.name), str(spec.origin), "exec", dont_inherit=True)
    exec(code, vars(main))
