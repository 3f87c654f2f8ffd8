"""The few kinds of edit that patches make to a function.

Templates are Python. `BODY` in one stands for the statements that were there, and `HERE` for the
expression. Names that they bring in start with `_fxtl_`.
"""

import ast
import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any

from ._recompile import Definition, Edit
from ._source import Source


def children(node: ast.AST, lines: Sequence[int]) -> list[ast.AST]:
    """The children of `node` that could reach one of these (sorted) lines."""
    return [child for child in ast.iter_child_nodes(node) if _may_reach(child, lines)]


def _may_reach(node: Any, lines: Sequence[int]) -> bool:
    # A statement with a body may come from a template, and then its own lines say nothing.
    if not hasattr(node, "end_lineno") or hasattr(node, "body") or hasattr(node, "made"):
        return True
    index = bisect_left(lines, node.lineno)
    return index < len(lines) and lines[index] <= node.end_lineno


def swap_child(parent: ast.AST, old: ast.AST, new: Any) -> None:
    """Put `new`, a node or a list of statements, in the place of `old`."""
    for field, value in ast.iter_fields(parent):
        if value is old:
            setattr(parent, field, new)
        elif isinstance(value, list) and old in value:
            index = value.index(old)
            value[index : index + 1] = new if isinstance(new, list) else [new]


def fill(template: str, at: Any, hole: str = "", filling: Any = None) -> list[Any]:
    """The template's statements, placed on the line of `at`, with the hole filled."""
    tree: Any = ast.parse(template)
    for node in list(ast.walk(tree)):
        if hasattr(node, "lineno"):
            place: Any = node
            place.lineno = place.end_lineno = at.lineno
            place.col_offset = place.end_col_offset = at.col_offset
            place.made = True
        for child in list(ast.iter_child_nodes(node)):
            name = child.value if hole == "BODY" and isinstance(child, ast.Expr) else child
            if isinstance(name, ast.Name) and name.id == hole:
                swap_child(node, child, filling)
    return tree.body  # type: ignore[no-any-return]


def _replace(
    pattern: str, matches: Callable[[Any, str], object], replacement: Callable[[Any], Any]
) -> Edit:
    def edit(definition: Definition, source: Source) -> int:
        span = range(definition.lineno, (definition.end_lineno or 0) + 1)
        search = re.compile(pattern).search
        lines = [number for number in span if search(source.lines[number - 1])]

        def visit(parent: ast.AST) -> int:
            changes = 0
            for node in children(parent, lines):
                number = getattr(node, "lineno", 0)
                original = number in lines and not hasattr(node, "made")
                if original and matches(node, source.lines[number - 1]):
                    swap_child(parent, node, replacement(node))
                    changes += 1
                else:
                    changes += visit(node)
            return changes

        return visit(definition)

    return edit


def substitute(pattern: str, template: str, *, on_lines: str = "") -> Edit:
    """Replace each expression, read on a single line, whose text is `pattern`."""

    def matches(node: Any, line: str) -> object:
        return (
            isinstance(node, ast.expr)
            and node.lineno == node.end_lineno
            and isinstance(getattr(node, "ctx", ast.Load()), ast.Load)
            and re.fullmatch(pattern, line.encode()[node.col_offset : node.end_col_offset].decode())
        )

    return _replace(
        on_lines or pattern, matches, lambda node: fill(template, node, "HERE", node)[0].value
    )


def surround(pattern: str, template: str, *, returns: str = "") -> Edit:
    """Wrap each statement that starts with `pattern`, and optionally the values that it returns."""

    def matches(node: Any, line: str) -> object:
        return isinstance(node, ast.stmt) and re.match(pattern, line.lstrip())

    def replacement(statement: ast.stmt) -> list[ast.stmt]:
        for node in ast.walk(statement) if returns else ():
            if isinstance(node, ast.Return) and node.value:
                node.value = fill(returns, node, "HERE", node.value)[0].value
        return fill(template, statement, "BODY", statement)

    return _replace(pattern, matches, replacement)


def wrap_body(template: str, *, of: str = "") -> Edit:
    """Wrap the whole body of the function, or of the one called `of` that is nested in it."""

    def edit(definition: Definition, source: Source) -> int:
        found = [definition]
        if of:
            found = [n for n in ast.walk(definition) if isinstance(n, Definition) and n.name == of]
        for node in found:
            start = int(ast.get_docstring(node, clean=False) is not None)
            node.body[start:] = fill(template, node.body[start], "BODY", node.body[start:])
        return len(found)

    return edit


def together(*edits: Edit) -> Edit:
    """All of `edits`, counting as a change only if each of them found something."""
    return lambda definition, source: min([edit(definition, source) for edit in edits])
