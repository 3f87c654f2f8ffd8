"""The few kinds of edit that patches make to a function.

Patterns and templates are Python. A pattern is compared with the syntax tree, so layout does not
matter, and what it leaves out or gives as `...` matches anything: `f()` is any call of `f`. In a
template, `BODY` stands for the statements that were there and `HERE` for the expression. Names that
a template brings in start with `_fxtl_`.

Equal edits are one object, so an edit that two patches ask for is made once.
"""

import ast
import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from .recompile import Definition, Edit
from .source import Source


def children(node: ast.AST, lines: Sequence[int] | None) -> list[ast.AST]:
    """The children of `node`, or just those that could reach one of these (sorted) lines."""
    found = []
    for field in node._fields:
        value = getattr(node, field, None)
        for child in value if type(value) is list else (value,):
            if not isinstance(child, ast.AST) or not child._fields:
                continue
            if lines is None:
                found.append(child)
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
    line, column = at.lineno, at.col_offset
    place = {"lineno": line, "end_lineno": line, "col_offset": column, "end_col_offset": column}
    pairs = [(tree, statement) for statement in tree.body]
    for parent, node in pairs:
        name = node.value if hole == "BODY" and type(node) is ast.Expr else node
        if type(name) is ast.Name and name.id == hole:
            swap_child(parent, node, filling)
        else:
            pairs += [(node, child) for child in children(node, None)]
            vars(node).update(place, made=True)
    return tree.body  # type: ignore[no-any-return]


def _matches(pattern: Any, node: Any) -> bool:
    if type(pattern) is list:
        return len(node) >= len(pattern) and all(map(_matches, pattern, node))
    if not isinstance(pattern, ast.AST):
        return pattern is None or bool(pattern == node)
    bare = pattern.value if type(pattern) is ast.Expr else pattern
    if type(bare) is ast.Constant and bare.value is ...:
        return True
    return type(pattern) is type(node) and all(
        _matches(getattr(pattern, field, None), getattr(node, field, None))
        for field in pattern._fields
    )


def _replace(
    patterns: Sequence[str], replacement: Callable[[Any], Any], template: str, *, expressions: bool
) -> Edit:
    def apply(definition: Definition, source: Source) -> int:
        trees: list[ast.AST] = []
        lines: list[int] = []
        span = range(definition.lineno, (definition.end_lineno or 0) + 1)
        for pattern in patterns:
            word = max(re.findall(r"\w+", pattern), key=len)
            if near := [number for number in span if word in source.lines[number - 1]]:
                tree: Any = ast.parse(pattern).body[0]
                trees.append(tree.value if expressions else tree)
                lines = sorted(lines + near)

        def visit(parent: ast.AST) -> int:
            changes = 0
            for node in children(parent, lines):
                if not hasattr(node, "made") and any(_matches(tree, node) for tree in trees):
                    swap_child(parent, node, replacement(node))
                    changes += 1
                else:
                    changes += visit(node)
            return changes

        return visit(definition) if trees else 0

    return Edit(patterns[0], apply, template)


@cache
def substitute(*patterns: str, by: str) -> Edit:
    """Replace each expression that is like one of the patterns."""
    return _replace(
        patterns, lambda node: fill(by, node, "HERE", node)[0].value, by, expressions=True
    )


def _wrap_returns(within: ast.AST, template: str) -> None:
    for node in _statements(within) if template else ():
        if isinstance(node, ast.Return) and node.value:
            node.value = fill(template, node, "HERE", node.value)[0].value


@cache
def surround(*patterns: str, by: str, returning: str = "") -> Edit:
    """Replace each statement that is like one of the patterns, and the values that it returns."""

    def replacement(statement: ast.stmt) -> list[ast.stmt]:
        _wrap_returns(statement, returning)
        return fill(by, statement, "BODY", statement)

    return _replace(patterns, replacement, f"{by}\n{returning}", expressions=False)


def require(expression: str) -> Edit:
    """Changes nothing, but makes sure that the function has code that a template relies on."""
    return substitute(expression, by="HERE")


@cache
def wrap_body(template: str, *, of: str = "", returning: str = "") -> Edit:
    """Wrap the whole body of the function, or of the one called `of` that is nested in it."""

    def apply(definition: Definition, source: Source) -> int:
        found = [definition]
        if of:
            found = [
                n for n in _statements(definition) if isinstance(n, Definition) and n.name == of
            ]
        for node in found:
            _wrap_returns(node, returning)
            start = int(ast.get_docstring(node, clean=False) is not None)
            node.body[start:] = fill(template, node.body[start], "BODY", node.body[start:])
        return len(found)

    return Edit(f"def {of}(", apply, f"{template}\n{returning}", reaches_closures=bool(of))


def within(manager: str, *, of: str = "") -> Edit:
    """Put the whole body in a `with` block."""
    return wrap_body(f"with {manager}:\n    BODY", of=of)


def prologue(statement: str, *, of: str = "") -> Edit:
    return wrap_body(f"{statement}\nBODY", of=of)


def holding(lock: str) -> str:
    """What follows `with` in a template, in order to hold a Lock."""
    return f"(_fxtl_held := {lock}).mutex(), _fxtl_held.held()"


def under(lock: str) -> str:
    """A template that runs BODY under a Lock."""
    return f"with {holding(lock)}:\n    BODY"


def locked(lock: str, *, of: str = "") -> Edit:
    return wrap_body(under(lock), of=of)
