"""Recompiles one function from its source, with edits, keeping all else about it.

The function object stays and only its `__code__` is swapped. So its identity, its aliases, its
file and its line numbers survive, and Dynamo's rules depend on each of those.
"""

import __future__

import ast
import builtins
import functools
import inspect
from collections.abc import Callable, Sequence
from importlib.machinery import SourceFileLoader
from types import CodeType, FunctionType
from typing import NamedTuple
from weakref import WeakKeyDictionary

from .._errors import Unfamiliar
from .functions import nested_code
from .source import Source, last_line
from .trees import children, parse

Definition = ast.FunctionDef | ast.AsyncFunctionDef


class Edit(NamedTuple):
    expected: str  # the code that it looks for
    apply: Callable[[Definition, Source], int]  # changes a definition, and counts the changes
    template: str = ""  # the code that it puts in
    reaches_closures: bool = True  # false if it is about the outer function's body as a whole
    changes: Callable[[ast.AST], bool] | None = None  # tells the nodes that it must not miss


# Several patches may edit one function, and each can be taken back on its own.
_history: WeakKeyDictionary[FunctionType, tuple[CodeType, list[Edit]]] = WeakKeyDictionary()


def edit_in_place(
    function: FunctionType, source: Source, edits: Sequence[Edit], *, compiles: bool = True
) -> list[Edit]:
    """Apply `edits`, and return those that found something to change."""
    original, earlier = _history.get(function, (function.__code__, []))
    definition = source.trees.pop(function, None) or edited(function, source, earlier)
    made = [edit for edit in edits if edit in earlier or _make(edit, definition, source)]
    for edit in made:
        _check_names(function, source, edit)
        if edit not in earlier:
            _check_composes(function, earlier, edit)
    if made and compiles:
        if not {*made} <= {*earlier}:
            function.__code__ = compiled(function, definition)
        _history[function] = original, earlier + made
    source.trees[function] = definition
    return made


def _make(edit: Edit, definition: Definition, source: Source) -> int:
    changes = edit.apply(definition, source)
    vars(definition)["templates"] += edit.template
    return changes


@functools.cache
def _nodes_of(template: str) -> list[ast.AST]:
    found = [parse(template)]
    for node in found:  # quicker than ast.walk
        found += children(node, None)
    return found


def _check_composes(function: FunctionType, earlier: Sequence[Edit], edit: Edit) -> None:
    """The earlier edits cannot reach what this one puts in, so it must have none of their code."""
    for other in earlier:
        if other.changes and any(map(other.changes, _nodes_of(edit.template))):
            raise Unfamiliar(
                f"{function.__qualname__}() has had `{other.expected}` replaced, which the edit "
                f"of `{edit.expected}` would bring back"
            )


@functools.cache
def names_read(template: str) -> set[str]:
    """The names of torch's that a template reads, with attributes of `self` as "self.name"."""
    found, own = set(), {"BODY", "HERE"}
    for node in _nodes_of(template):
        if type(node) is ast.Name and type(node.ctx) is ast.Load:
            found.add(node.id)
        elif type(node) is ast.Attribute and type(node.ctx) is ast.Load:
            found.update([f"self.{node.attr}"] * (getattr(node.value, "id", "") == "self"))
        elif type(node) is ast.comprehension:
            own.add(getattr(node.target, "id", ""))
    return {name for name in found - own if "_fxtl_" not in name}


def _check_names(function: FunctionType, source: Source, edit: Edit) -> None:
    """A template that names what torch has renamed would compile, and raise in the user's job."""
    codes = nested_code(original_code(function))
    known = {n for code in codes for n in (*code.co_varnames, *code.co_cellvars, *code.co_freevars)}
    for name in names_read(edit.template) - known:
        is_global = name in function.__globals__ or name in vars(builtins)
        if not (source.mentions(name[5:]) if name.startswith("self.") else is_global):
            nearest = source.nearest(name, range(codes[0].co_firstlineno, last_line(codes[0]) + 1))
            raise Unfamiliar(f"{function.__qualname__}() has changed: {nearest}")


def take_back(function: FunctionType, source: Source, edits: Sequence[Edit]) -> None:
    original, made = _history[function]
    left = made[::-1]
    for edit in edits:
        left.remove(edit)
    left.reverse()
    function.__code__ = compiled(function, edited(function, source, left)) if left else original
    _history[function] = original, left
    source.release()


def original_code(function: FunctionType) -> CodeType:
    return _history[function][0] if function in _history else function.__code__


def edits_of(function: FunctionType) -> list[Edit]:
    """The edits that the function runs with, oldest first."""
    return _history[function][1] if function in _history else []


def edited(function: FunctionType, source: Source, edits: Sequence[Edit]) -> Definition:
    """The function's definition as it is in the source, with these edits."""
    original = original_code(function)
    definition = _parse(original, source)
    # For the edits, which must know its local names and what earlier edits have done.
    vars(definition).update(code=original, templates="", bypassed=[])
    # A hook that instruments code (typeguard's) makes it differ from its source anyway.
    if source.late and type(source.module.__loader__) is SourceFileLoader:
        _check_same(original, compiled(function, definition))
    for edit in dict.fromkeys(edits):
        _make(edit, definition, source)
    return definition


def compiled(function: FunctionType, definition: Definition) -> CodeType:
    original = original_code(function)
    qualname = getattr(original, "co_qualname", None) or _guess_qualname(function)
    code = _compile(definition, original, qualname)
    if _signature(code) != _signature(original):
        raise Unfamiliar(f"{qualname}() does not match its source")
    return code


def _guess_qualname(function: FunctionType) -> str:
    """For Python 3.10, where code has no qualified name and `wraps` overwrites the function's."""
    name = function.__code__.co_name
    if function.__qualname__.rpartition(".")[2] == name and not hasattr(function, "__wrapped__"):
        return function.__qualname__
    return f"_.<locals>.{name}"


def _parse(code: CodeType, source: Source) -> Definition:
    """Parse just this function: parsing whole modules would slow `import torch` by a fifth."""
    lines, first = source.lines, code.co_firstlineno
    if code.co_name == "<lambda>":
        raise Unfamiliar(f"the lambda on line {first} cannot be rewritten")
    if first <= len(lines):
        indent = len(lines[first - 1]) - len(lines[first - 1].lstrip())
        last = last_line(code)
        while last < len(lines) and not lines[last][: indent + 1].strip(" \t)"):
            last += 1
        # Blank lines keep the line numbers, and `if 1:` lets the indentation stay.
        lead = "\n" * (first - 2) + "if 1:\n" if indent else "\n" * (first - 1)
        try:
            node = parse(lead + "\n".join(lines[first - 1 : last])).body[0]
        except (SyntaxError, IndexError):  # a string that is indented less than the code
            block = inspect.getblock([line + "\n" for line in lines[first - 1 :]])
            node = parse(lead + "".join(block)).body[0]
        if indent and isinstance(node, ast.If):
            node = node.body[0]
        if isinstance(node, Definition) and node.name == code.co_name:
            return node
    raise Unfamiliar(f"{code.co_name}() is not on line {first} of its source")


def _compile(definition: Definition, original: CodeType, qualname: str) -> CodeType:
    """Compile inside empty copies of the enclosing scopes, for closures, super() and mangling."""
    path = qualname.replace(".<locals>", "()").split(".")[:-1]
    cells = ", ".join(name for name in original.co_freevars if name != "__class__")
    scaffold = ""
    for depth, scope in enumerate(path):
        header = f"def {scope[:-2]}({cells})" if scope.endswith("()") else f"class {scope}"
        scaffold += f"{' ' * depth}{header}:\n"
    tree = parse(f"{scaffold}{' ' * len(path)}pass")
    body = tree.body
    for _ in path:
        body = body[0].body
    body[0] = definition
    flags = original.co_flags & __future__.annotations.compiler_flag
    compiled = compile(tree, original.co_filename, "exec", flags, dont_inherit=True)
    return next(
        code
        for code in nested_code(compiled)
        if (code.co_name, code.co_firstlineno) == (original.co_name, original.co_firstlineno)
    )


def _signature(code: CodeType) -> tuple[object, ...]:
    kind = code.co_flags & (inspect.CO_GENERATOR | inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], code.co_freevars, kind


def _check_same(loaded: CodeType, from_source: CodeType) -> None:
    def contents(code: CodeType) -> list[object]:
        return [
            (inner.co_names, [c for c in inner.co_consts if type(c) in (bool, int, bytes)])
            for inner in nested_code(code)
        ]

    if contents(loaded) != contents(from_source):
        raise Unfamiliar(f"{loaded.co_name}() has changed on disk since it was imported")
