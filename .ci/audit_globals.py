"""Lists the shared state in torch that nobody has looked at yet.

    python .ci/audit_globals.py

Run it with the torch to be reviewed. It finds the globals that a function rebinds, and the class
attributes and module-level containers that a context manager changes. Each is listed unless a patch
has isolated it or reviewed_globals.txt gives a reason. Exit status 1 means that there are some.
State in C++ is not found.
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

HOME = Path(torch.__file__).parent
REVIEWED = Path(__file__).with_name("reviewed_globals.txt")


CHANGING = {"add", "append", "clear", "discard", "extend", "insert", "pop", "remove", "update"}


def files() -> Iterator[Path]:
    return (file for file in sorted(HOME.rglob("*.py")) if HOME / "testing" not in file.parents)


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


def is_context_manager(function: ast.FunctionDef | ast.AsyncFunctionDef) -> bool:
    decorators = map(ast.unparse, function.decorator_list)
    return function.name in ("__enter__", "__exit__") or any(
        "contextmanager" in d for d in decorators
    )


def changed_in_place(node: ast.AST) -> ast.expr | None:
    """The container or the attribute that this node changes."""
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        return node.func.value if node.func.attr in CHANGING else None
    if isinstance(getattr(node, "ctx", ast.Load()), ast.Load):
        return None
    return (
        node.value
        if isinstance(node, ast.Subscript)
        else node
        if isinstance(node, ast.Attribute)
        else None
    )


def module_level(tree: ast.Module) -> set[str]:
    """The module's classes and objects, but for those that are per thread already."""
    classes = [node for node in tree.body if isinstance(node, ast.ClassDef)]
    local = [c.name for c in classes if any("local" in ast.unparse(base) for base in c.bases)]
    per_thread = re.compile("|".join([r"\blocal\(", "ContextVar", *local]))
    names = {node.name for node in classes}
    for node in tree.body:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if isinstance(target, ast.Name) and not per_thread.search(ast.unparse(node.value)):
                names.add(target.id)
    return names


def shared_state(file: Path) -> Iterator[tuple[str, int]]:
    """Each piece that this file's functions change, by its full name, with the line."""
    text = file.read_text(encoding="utf-8")
    if not re.search(
        r"^\s+global |contextmanager|__enter__|^\s+(?!self)[\w.]+\.\w+ [-+|]?= ", text, re.M
    ):
        return
    parts = file.relative_to(HOME.parent).with_suffix("").parts
    module, tree = ".".join(parts).removesuffix(".__init__"), ast.parse(text)
    aliases, own = imported_names(tree, ".".join(parts[:-1])), module_level(tree)
    for function in ast.walk(tree):
        if not isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef):
            continue
        nodes, manages = list(ast.walk(function)), is_context_manager(function)
        declared = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
        for node in nodes:
            if isinstance(node, ast.Name) and node.id in declared:
                if not isinstance(node.ctx, ast.Load):
                    yield f"{module}.{node.id}", node.lineno
            elif changed := changed_in_place(node):
                path = ast.unparse(changed)
                first, dot, rest = path.partition(".")
                name = aliases.get(first, first) + dot + rest
                if re.search(r"config\b|[(\[]", name):  # options are config_patch's business
                    continue
                if changed is node and is_module(name.rpartition(".")[0]):
                    yield name, node.lineno
                elif manages and (first in own or first == "cls" or ".__class__." in path):
                    yield f"{module}.{path}", node.lineno
                elif manages and name.startswith("torch."):
                    yield name, node.lineno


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
    found = {
        name: f"{file.relative_to(HOME)}:{n}" for file in files() for name, n in shared_state(file)
    }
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
