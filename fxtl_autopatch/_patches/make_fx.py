"""What make_fx keeps while it runs: the current tracer, its decompositions, the operator at hand.

Shared, one thread's graph is decomposed with another's table, and control flow is traced by the
wrong tracer.
"""

from contextvars import ContextVar

from .._edits import surround
from .._target import Target
from .._threads import Fresh, Slot, only_thread

_IF_ONLY = """
if key in self._dispatch_cache and _fxtl_only_thread():
    BODY
"""


def apply(target: Target) -> None:
    target.only_with("_MakefxTracer")
    state = {
        "CURRENT_DECOMPOSITION_TABLE": Fresh(dict),
        "ORIGINAL_ATEN": Slot(None),
        "_FAKE_TENSOR_ID_TO_PROXY_MAP_FOR_EXPORT": Fresh(dict),
    }
    namespace = vars(target.module)
    shared = {k: slot for k, slot in state.items() if type(namespace.get(k)) is not ContextVar}
    target.isolate({"_CURRENT_MAKE_FX_TRACER": Slot(None)}, if_present=shared)


def symbolic_mode(target: Target) -> None:
    target.isolate({"SYM_FUNCTION_MODE": Slot(None)})


def dispatch_cache(target: Target) -> None:
    """Two traces can miss an operator's cache together, and the slower must not object."""
    objection = r"assert key not in self\._dispatch_cache|if key in self\._dispatch_cache:"
    target.only_with("_dispatch_cache")
    target.edit("OpOverload._get_dispatch", surround(objection, _IF_ONLY), only_thread=only_thread)
