"""The few kinds of edit that patches make to a function.

Patterns and templates are Python. A pattern is compared with the syntax tree, so layout does not
matter, and what it leaves out or gives as `...` matches anything: `f()` is any call of `f`. In a
template, `BODY` stands for the statements that were there and `HERE` for the expression. Names that
a template brings in start with `_fxtl_`.

Equal edits are one object, so an edit that two patches ask for is made once. Different edits of one
function compose, or the later one is a misfit. It reaches the code that earlier edits have put in.
It must not want an expression that one of them can bypass, nor bring back what one has replaced.
"""

import ast
import re
from collections.abc import Callable, Collection, Sequence
from functools import cache, partial
from typing import Any

from .._errors import Unfamiliar
from .recompile import Definition, Edit
from .source import Source
from .trees import children, parse, statements, swap_child


def fill(template: str, at: Any, hole: str = "", filling: Any = None) -> list[Any]:
    """The template's statements, placed on the line of `at`, with the hole filled."""
    tree = parse(template)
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


def replace_nodes(
    definition: Definition,
    source: Source,
    words: Collection[str],
    is_wanted: Callable[[ast.AST], bool],
    replacement: Callable[[Any], Any],
    *,
    bypasses: bool = False,
) -> int:
    """Replace the nodes that are wanted, and count them. Each has one of the words on its lines.

    A replacement `bypasses` a node if it can give a value without evaluating that node.
    """
    for node in filter(is_wanted, vars(definition)["bypassed"]):
        raise Unfamiliar(f"{definition.name}() has two edits of `{ast.unparse(node)}`")
    span = range(definition.lineno, (definition.end_lineno or 0) + 1)
    lines: list[int] | None = None  # the source cannot say where a template's words are
    if not any(word in vars(definition)["templates"] for word in words):
        lines = sorted({n for word in words for n in span if word in source.lines[n - 1]})
    # A template that has BODY twice has the same statements in both places.
    visited, once = set(), cache(replacement)

    def visit(parent: ast.AST) -> int:
        visited.add(parent)
        changes = 0
        for node in children(parent, lines):
            if is_wanted(node):
                swap_child(parent, node, once(node))
                vars(definition)["bypassed"] += [node] * bypasses
                changes += 1
            elif node not in visited:
                changes += visit(node)
        return changes

    return visit(definition) if lines != [] else 0


def _replace(
    patterns: Sequence[str], replacement: Callable[[Any], Any], template: str, *, expressions: bool
) -> Edit:
    words = [max(re.findall(r"\w+", pattern), key=len) for pattern in patterns]
    trees: list[ast.AST] = [parse(pattern).body[0] for pattern in patterns]
    trees = [vars(tree)["value"] for tree in trees] if expressions else trees

    kinds = set(map(type, trees))

    def is_wanted(node: ast.AST) -> bool:
        return type(node) in kinds and any(_matches(tree, node) for tree in trees)

    apply = partial(replace_nodes, words=words, is_wanted=is_wanted, replacement=replacement)
    if expressions and ("HERE" not in template or " else " in template):
        apply = partial(apply, bypasses=True)
    return Edit(patterns[0], apply, template, changes=None if template == "HERE" else is_wanted)


@cache
def substitute(*patterns: str, by: str) -> Edit:
    """Replace each expression that is like one of the patterns."""
    return _replace(
        patterns, lambda node: fill(by, node, "HERE", node)[0].value, by, expressions=True
    )


def _wrap_returns(within: ast.AST, template: str) -> None:
    for node in statements(within) if template else ():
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
                n for n in statements(definition) if isinstance(n, Definition) and n.name == of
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


def taking(lock: str) -> str:
    """What follows `with` in a template, in order to hold a Lock."""
    return f"(_fxtl_held := {lock}).mutex(), _fxtl_held.held()"


def under(lock: str) -> str:
    """A template that runs BODY under a Lock."""
    return f"with {taking(lock)}:\n    BODY"


def locked(lock: str, *, of: str = "") -> Edit:
    return wrap_body(under(lock), of=of)
