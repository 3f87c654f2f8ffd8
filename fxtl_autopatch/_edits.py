"""The few kinds of edit that patches make to a function.

Templates are Python. `BODY` in one stands for the statements that were there, and `HERE` for the
expression. Names that they bring in start with `_fxtl_`.
"""

import ast
import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

from ._recompile import Definition, Edit
from ._source import Source


def children(node: ast.AST, lines: Sequence[int]) -> list[ast.AST]:
    """The children of `node` that could reach one of these (sorted) lines."""
    found = []
    for field in node._fields:
        value = getattr(node, field, None)
        for child in value if type(value) is list else (value,):
            if not isinstance(child, ast.AST) or not child._fields:
                continue
            facts = vars(child)
            # The lines of a template say nothing, and a definition's leave out its decorators.
            if "lineno" in facts and "made" not in facts and not facts.get("decorator_list"):
                index = bisect_left(lines, facts["lineno"])
                if index == len(lines) or lines[index] > facts["end_lineno"]:
                    continue
            found.append(child)
    return found


def _statements(node: ast.AST) -> list[Any]:
    """`node` and the statements within it. ast.walk would visit every expression too."""
    found = [node]
    for outer in found:
        for field in ("body", "handlers", "cases", "orelse", "finalbody"):
            found += getattr(outer, field, ())
    return found


def swap_child(parent: ast.AST, old: ast.AST, new: Any) -> None:
    """Put `new`, a node or a list of statements, in the place of `old`."""
    for field in parent._fields:
        value = getattr(parent, field, None)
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
        hits = map(re.compile(pattern).search, source.lines[span.start - 1 : span.stop - 1])
        lines = list(compress(span, hits))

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
        for node in _statements(statement) if returns else ():
            if isinstance(node, ast.Return) and node.value:
                node.value = fill(returns, node, "HERE", node.value)[0].value
        return fill(template, statement, "BODY", statement)

    return _replace(pattern, matches, replacement)


def wrap_body(template: str, *, of: str = "") -> Edit:
    """Wrap the whole body of the function, or of the one called `of` that is nested in it."""

    def edit(definition: Definition, source: Source) -> int:
        found = [definition]
        if of:
            found = [
                n for n in _statements(definition) if isinstance(n, Definition) and n.name == of
            ]
        for node in found:
            start = int(ast.get_docstring(node, clean=False) is not None)
            node.body[start:] = fill(template, node.body[start], "BODY", node.body[start:])
        return len(found)

    return edit


def together(*edits: Edit) -> Edit:
    """All of `edits`, counting as a change only if each of them found something."""
    return lambda definition, source: min([edit(definition, source) for edit in edits])
