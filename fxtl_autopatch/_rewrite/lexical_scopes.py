"""The edit that redirects a function's uses of some globals, following Python's scoping rules."""

import ast
from collections.abc import Callable, Iterator
from inspect import CO_OPTIMIZED
from types import CodeType
from typing import Any

from .._errors import Unfamiliar
from .edits import children, swap_child
from .functions import nested_code
from .recompile import Definition, Edit
from .source import Source

_Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
_Scope = Definition | ast.Lambda | ast.ClassDef | _Comprehension


def redirect(names: set[str], lines: list[int], to: Callable[[ast.Name], ast.expr]) -> Edit:
    """Replace each use of the globals `names`, which occur only on `lines`, by `to(use)`."""

    def visit(parent: ast.AST, node: Any, here: set[str], inherited: set[str]) -> int:
        """`here` holds the names that are global in this scope; `inherited`, in a nested one."""
        if isinstance(node, ast.Name) and node.id in here:
            swap_child(parent, node, to(node))
            return 1
        _refuse_unusual_binding(node, here)
        if not isinstance(node, _Scope):
            return sum(visit(node, child, here, inherited) for child in children(node, lines))
        outer = sum(visit(*pair, here, inherited) for pair in _outer_parts(node))
        return outer + enter(node, inherited)

    def enter(scope: Any, inherited: set[str]) -> int:
        bound, declared = set(), set()
        if hasattr(scope, "args"):
            bound = {node.arg for node in ast.iter_child_nodes(scope.args) if type(node) is ast.arg}
        pending = [node for _, node in _inner_parts(scope)]
        for node in pending:
            if isinstance(node, ast.Global):
                declared.update(node.names)
            elif isinstance(node, ast.Nonlocal):
                bound.update(node.names)
            bound.add(_bound_name(node))
            if not isinstance(node, _Scope):
                pending += children(node, lines)
            elif isinstance(node, _Comprehension):  # `:=` in one binds in the scope around it
                pending += [n for n in ast.walk(node) if isinstance(n, ast.NamedExpr)]
        here = (inherited - bound) | (declared & names)
        # The functions in a class do not see the names of its body.
        nested = inherited if isinstance(scope, ast.ClassDef) else here
        return sum(visit(*pair, here, nested) for pair in _inner_parts(scope))

    def everywhere(parent: ast.AST, node: Any) -> int:
        if type(node) is ast.Name and node.id in names:
            swap_child(parent, node, to(node))
            return 1
        _refuse_unusual_binding(node, names)
        return sum([everywhere(node, child) for child in children(node, lines)])

    def edit(definition: Definition, source: Source) -> int:
        code: CodeType = vars(definition)["code"]
        if not _has_namesakes(code, names):
            return sum(everywhere(definition, node) for node in list(definition.body))
        return enter(definition, names - set(code.co_freevars))

    return Edit(", ".join(sorted(names)), edit)


def _has_namesakes(code: CodeType, names: set[str]) -> bool:
    """Whether any of `names` may mean something other than the global. It hardly ever does."""
    return any(
        not inner.co_flags & CO_OPTIMIZED  # a class body
        or not names.isdisjoint(inner.co_varnames + inner.co_cellvars + inner.co_freevars)
        for inner in nested_code(code)
    )


def _refuse_unusual_binding(node: Any, names: set[str]) -> None:
    if _bound_name(node) in names:
        raise Unfamiliar(f"line {node.lineno} binds {_bound_name(node)} in an unusual way")


def _bound_name(node: Any) -> str:
    if isinstance(node, ast.Name):
        return "" if isinstance(node.ctx, ast.Load) else node.id
    if isinstance(node, ast.NamedExpr):
        return node.target.id
    if isinstance(node, ast.alias):
        return node.asname or node.name.partition(".")[0]
    if isinstance(node, ast.MatchMapping):
        return node.rest or ""
    return getattr(node, "name", None) or ""  # def, class, except ... as, match captures


def _outer_parts(scope: Any) -> Iterator[tuple[ast.AST, ast.AST]]:
    """(parent, child) for the parts of a scope that are evaluated in the scope around it."""
    if isinstance(scope, _Comprehension):
        yield scope.generators[0], scope.generators[0].iter
    else:
        body = scope.body if isinstance(scope.body, list) else [scope.body]
        yield from ((scope, n) for n in list(ast.iter_child_nodes(scope)) if n not in body)


def _inner_parts(scope: Any) -> list[tuple[ast.AST, ast.AST]]:
    if not isinstance(scope, _Comprehension):
        return [(scope, n) for n in (scope.body if isinstance(scope.body, list) else [scope.body])]
    first = scope.generators[0]
    return [(scope, n) for n in ast.iter_child_nodes(scope) if n is not first] + [
        (first, n) for n in (first.target, *first.ifs)
    ]
