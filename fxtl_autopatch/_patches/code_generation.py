"""A compiled graph gets its Python code at its first run, outside Dynamo's lock.

Threads that start on a new graph together all generate it. Each leaves its table of variable names
on the graph's nodes, they mix up each other's, and the wrong code is kept. Now each has its own.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from .._edits import substitute, surround, together
from .._holds import shared_context
from .._target import Target
from .._threads import local, only_thread

_OWN_NAME = """\
n.name if (_fxtl_table := _fxtl_local.values.get(self)) is None \
else _fxtl_table.create_name(n.name, n)
"""
# Generating a graph's code marks its subgraphs as having none, though they may just have got it.
_UNLESS_MARKED_AGAIN = """
if self._needs_recompile() and _fxtl_only_thread():
    self.real_recompile()
    BODY
"""


@contextmanager
def _naming(graph: object, table: Any, stock: AbstractContextManager[None]) -> Iterator[None]:
    values = local.values
    outer = values.get(graph)
    try:
        values[graph] = table
        with shared_context((__name__, id(graph)), lambda: stock):
            yield
    finally:
        values.pop(graph, None)
        if outer is not None:
            values[graph] = outer


def names(target: Target) -> None:
    edit = together(
        substitute(r"namespace\.create_name\(.*\)", _OWN_NAME),
        substitute(r"override_node_repr\(self\)", "_fxtl_naming(self, namespace, HERE)"),
    )
    target.edit("Graph.python_code", edit, local=local, naming=_naming)


def first_run(target: Target) -> None:
    edit = surround(r"(assert not|if) self\._needs_recompile\(\)", _UNLESS_MARKED_AGAIN)
    target.edit("_LazyGraphModule._lazy_forward", edit, only_thread=only_thread)
