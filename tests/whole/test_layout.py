"""Imports point one way, as the map in docs/developing.md says."""

import ast
import importlib.util
import re

from helpers import ROOT

from fxtl_autopatch._patches import PATCHES

PACKAGE = ROOT / "fxtl_autopatch"


def rows_of_the_map():
    """For each folder, the number of its row."""
    text = (ROOT / "docs/developing.md").read_text().partition("| In `fxtl_autopatch/`")[2]
    cells = re.findall(r"^\| (`.*?) \|", text.partition("\n\n")[0], re.MULTILINE)
    return {name: row for row, cell in enumerate(cells) for name in re.findall(r"`(\w+)/`", cell)}


def imports():
    """The path of each module in a folder, beside that of each name that it imports from one."""
    for file in PACKAGE.glob("*/**/*.py"):
        path = file.relative_to(ROOT).with_suffix("").parts
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom):
                name = "." * node.level + (node.module or "")
                module = importlib.util.resolve_name(name, ".".join(path[:-1])).split(".")
                for imported in ([*module, alias.name] for alias in node.names):
                    if imported[0] == PACKAGE.name and (PACKAGE / imported[1]).is_dir():
                        yield path[1:], tuple(imported[1:])


def is_a_race(path):
    return path[0] == "_patches" and path[-1] in ("race", "cold", "late")


def test_the_map_has_every_folder():
    assert rows_of_the_map().keys() == {file.parent.name for file in PACKAGE.glob("*/__init__.py")}


def test_imports_point_down_the_map():
    rows = rows_of_the_map()
    upward = [
        (path, imported)
        for path, imported in imports()
        if path[0] != imported[0] and rows[imported[0]] <= rows[path[0]] and not is_a_race(path)
    ]
    assert upward == []


def test_an_area_reaches_into_another_only_for_a_patch_that_it_needs():
    crossing = [
        (path, imported)
        for path, imported in imports()
        if path[0] == imported[0] == "_patches" and len(path) > 2 and not is_a_race(path)
        if imported[1] != path[1] and imported[2] not in PATCHES[path[2]].needs
    ]
    assert crossing == []
