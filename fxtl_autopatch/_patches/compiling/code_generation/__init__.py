"""Threads that first run a compiled graph together garble its Python code, which is generated at
that run, outside Dynamo's lock.

Threads that start on a new graph together all generate it. Each leaves its table of variable names
on the graph's nodes, they mix up each other's, and the wrong code is kept. Now each thread has its
own table of variable names.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from fxtl_autopatch._rewrite.edits import substitute, surround
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state.shared_changes import shared_context
from fxtl_autopatch._state.threads import local

PATCH = Patch("threads' first runs of one graph garbling its code")

_OWN_NAME = """\
n.name if (_fxtl_table := _fxtl_local.values.get(self)) is None \
else _fxtl_table.create_name(n.name, n)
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


@PATCH.step("torch.fx.graph")
def names(target: Target) -> None:
    target.edit(
        "Graph.python_code",
        substitute("namespace.create_name()", by=_OWN_NAME),
        substitute("override_node_repr(self)", by="_fxtl_naming(self, namespace, HERE)"),
        local=local,
        naming=_naming,
    )


@PATCH.step("torch.fx._lazy_graph_module")
def first_run(target: Target) -> None:
    """Generating a graph's code marks its subgraphs as having none, though one may just have got
    it. The call that follows generates it again, so there is nothing to object to."""
    objections = "assert not self._needs_recompile()", "if self._needs_recompile(): raise"
    target.edit("_LazyGraphModule._lazy_forward", surround(*objections, by="pass"))
