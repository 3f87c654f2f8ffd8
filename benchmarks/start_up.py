"""What the hook costs a process that has nothing to do with torch, beside two other .pth hooks."""

import subprocess
import sys
import tempfile
import venv
from operator import truediv
from pathlib import Path

from instructions import counted

ROOT = Path(__file__).resolve().parent.parent
HOOKS = {"fxtl_autopatch": str(ROOT), "coverage": "coverage", "autowrapt": "autowrapt wrapt"}
MODULES = 500
# Real modules: the standard library in order, but for those that act or need a screen.
_STANDARD = f"""
import os, sys
names = sorted(n for n in sys.stdlib_module_names if n[0] != "_")
for package in "encodings email multiprocessing xml.dom xml.sax http urllib wsgiref".split():
    files = os.listdir(os.path.join(os.path.dirname(os.__file__), *package.split(".")))
    names += [package + "." + file[:-3] for file in sorted(files) if file[0] != "_"]
goal = len(sys.modules) + {MODULES}
for name in names:
    if len(sys.modules) < goal and not name.startswith(("antigr", "idle", "this", "tk", "turtle")):
        try:
            __import__(name)
        except Exception:
            pass
assert len(sys.modules) >= goal
"""


def _measure(folder: Path, packages: str) -> list[int]:
    venv.create(folder, symlinks=True)
    python = str(folder / "bin" / "python")
    if packages:
        install = [sys.executable, "-m", "uv", "--quiet", "--system-certs", "pip", "install"]
        options = ["--python", python, "--no-deps", "--compile-bytecode"]
        names = [packages] if Path(packages).exists() else packages.split()
        subprocess.run([*install, *options, *names], check=True)
    modules = folder / "modules"
    modules.mkdir()
    for number in range(MODULES):
        (modules / f"m{number}.py").write_text("def f():\n    pass\n")
    imports = f"for n in range({MODULES}): __import__(f'm{{n}}')"
    script = f"import sys; sys.path.insert(0, {str(modules)!r})\n{imports}"
    for code in (_STANDARD, script):  # writes the bytecode
        subprocess.run([python, "-W", "ignore", "-c", code], cwd=folder, check=True)
    empty, *importing = (counted([python, "-c", code])[0] for code in ("pass", _STANDARD, script))
    return [empty, *(count - empty for count in importing)]


def ratios() -> dict[str, list[float]]:
    """For each hook against none: `python -c pass`, real imports, and the cheapest possible."""
    with tempfile.TemporaryDirectory() as temporary:
        bare = _measure(Path(temporary, "0"), "")
        found = {
            name: _measure(Path(temporary, str(number)), packages)
            for number, (name, packages) in enumerate(HOOKS.items(), 1)
        }
    return {name: list(map(truediv, cost, bare)) for name, cost in found.items()}
