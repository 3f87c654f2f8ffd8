"""Parses, walks and changes syntax trees. This runs for each edit while torch is imported, so the
walks visit fewer nodes than those of the module `ast`.
"""

import ast
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

_PARSE_ATTEMPTS = 100


def parse(text: str) -> Any:
    """Python 3.11 has one depth counter for all parses, so one that another thread's has
    interrupted raises SystemError. `numpy.load` parses, for one."""
    for _ in range(_PARSE_ATTEMPTS - 1):
        try:
            return ast.parse(text)
        except SystemError:
            pass
    return ast.parse(text)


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


def statements(node: ast.AST) -> list[Any]:
    """`node` and the statements within it."""
    found = [node]
    for outer in found:
        for field in ("body", "handlers", "cases", "orelse", "finalbody"):
            found += getattr(outer, field, ())
    return list(dict.fromkeys(found))  # a template may have the same ones in two places


def swap_child(parent: ast.AST, old: ast.AST, new: Any) -> None:
    """Put `new`, a node or a list of statements, in the place of `old`."""
    for field in parent._fields:
        value = getattr(parent, field, None)
        if value is old:
            setattr(parent, field, new)
        elif isinstance(value, list) and old in value:
            index = value.index(old)
            value[index : index + 1] = new if isinstance(new, list) else [new]
