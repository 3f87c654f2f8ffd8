"""Lists the globals in torch's tracing packages that nobody has looked at yet.

    python .ci/audit_globals.py

Run it with the torch to be reviewed. A global is listed if a function rebinds it, by `global` or
as `module.name = ...`, and it is neither isolated nor given a reason in reviewed_globals.txt.
Exit status 1 means that there are some. Objects that are changed in place are not found.
"""

import ast
import importlib.util
import re
import sys
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

import torch

import fxtl_autopatch

PACKAGES = (
    *("_decomp", "_dispatch", "_dynamo", "_export", "_functorch", "_higher_order_ops", "_library"),
    *("_subclasses", "compiler", "export", "fx", "_guards.py", "_ops.py"),
    *("utils/_config_module.py", "utils/_python_dispatch.py", "utils/checkpoint.py"),
)
HOME = Path(torch.__file__).parent
REVIEWED = Path(__file__).with_name("reviewed_globals.txt")


def files() -> Iterator[Path]:
    for path in (HOME / package for package in PACKAGES):
        yield from sorted(path.rglob("*.py")) if path.is_dir() else filter(Path.exists, [path])


@cache
def is_module(name: str) -> bool:
    path = HOME.parent.joinpath(*name.split("."))
    return name.startswith("torch.") and (path.is_dir() or path.with_suffix(".py").exists())


def imported_names(tree: ast.Module, package: str) -> dict[str, str]:
    names = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names |= {alias.asname: alias.name for alias in node.names if alias.asname}
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names |= {alias.asname or alias.name: f"{base}.{alias.name}" for alias in node.names}
    return names


def rebound(file: Path) -> Iterator[tuple[str, int]]:
    """Each global that this file's functions rebind, by its full name, with the line."""
    text = file.read_text(encoding="utf-8")
    if not re.search(r"\bglobal\b|(?<!self)\.\w+ [-+|]?= ", text):
        return
    parts = file.relative_to(HOME.parent).with_suffix("").parts
    module, tree = ".".join(parts).removesuffix(".__init__"), ast.parse(text)
    aliases = imported_names(tree, ".".join(parts[:-1]))
    for function in ast.walk(tree):
        if not isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef):
            continue
        nodes = list(ast.walk(function))
        declared = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
        for node in nodes:
            if isinstance(getattr(node, "ctx", ast.Load()), ast.Load):
                continue
            if isinstance(node, ast.Name) and node.id in declared:
                yield f"{module}.{node.id}", node.lineno
            elif isinstance(node, ast.Attribute):
                first, dot, rest = ast.unparse(node.value).partition(".")
                owner = aliases.get(first, first) + dot + rest
                if is_module(owner) and not owner.endswith("config"):  # config_patch's business
                    yield f"{owner}.{node.attr}", node.lineno


def is_isolated(name: str) -> bool:
    module, _, attribute = name.rpartition(".")
    return isinstance(vars(type(sys.modules.get(module))).get(attribute), property)


def reviewed_patterns() -> list[str]:
    """Each paragraph is a reason, in comment lines, and then the names that it covers."""
    patterns = []
    for paragraph in REVIEWED.read_text().split("\n\n"):
        lines = paragraph.strip().splitlines()
        if not lines[0].startswith("#"):
            sys.exit(f"{REVIEWED.name}: no reason is given for {lines[0]}")
        patterns += [f"torch.{line}" for line in lines if not line.startswith("#")]
    return patterns


def main() -> int:
    fxtl_autopatch.assert_active()
    found = {name: f"{file.relative_to(HOME)}:{n}" for file in files() for name, n in rebound(file)}
    patterns = reviewed_patterns()
    shared = [name for name in sorted(found) if not is_isolated(name)]
    new = [name for name in shared if not any(fnmatchcase(name, p) for p in patterns)]
    for name in new:
        print(f"{name.removeprefix('torch.')}  {found[name]}")
    counts = f"{len(found) - len(shared)} isolated, {len(shared) - len(new)} reviewed"
    print(f"torch {torch.__version__}: {counts}, {len(new)} to look at")
    return int(bool(new))


if __name__ == "__main__":
    sys.exit(main())
