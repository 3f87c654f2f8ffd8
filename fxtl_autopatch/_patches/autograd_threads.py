"""Lends a thread's state to the autograd threads that run its backward pass.

On a GPU, backward runs in the engine's own threads. On stock PyTorch they see the globals of a
surrounding make_fx, config.patch or set_stance; once those are thread-local, they would not. So
that isolating a global never harms a single-threaded program, an engine thread reads and writes
the values of whichever thread called backward.
"""

import sys

import torch

from .._edits import wrap_body
from .._target import Target
from .._threads import Values, current, get_ident, lenders, local

_KEY = "fxtl_autopatch"

_LEND = """
_fxtl_loan = _fxtl_Loan()
try:
    BODY
finally:
    _fxtl_loan.end()
"""


class Loan:
    # Torch carries this store along with each backward task. Before it could remove an entry it
    # also miscounted references to one, so there we go by who is inside backward instead.
    carried = False

    __slots__ = ("compiling", "outer", "values")

    def __init__(self) -> None:
        self.values: Values = local.values
        self.outer = _loan() if _open else None
        lock = getattr(sys.modules.get("torch._dynamo.convert_frame"), "compile_lock", None)
        self.compiling: bool = lock is not None and lock._is_owned()
        if self.outer is not None:
            self.compiling |= caller_is_compiling()
        _open.add(self)
        if self.carried:
            torch._C._stash_obj_in_tls(_KEY, self)

    def end(self) -> None:
        _open.discard(self)
        if self.carried:
            if self.outer is None:
                torch._C._remove_obj_from_tls(_KEY)
            else:
                torch._C._stash_obj_in_tls(_KEY, self.outer)


_open: set[Loan] = set()


def _loan() -> Loan | None:
    """The backward call that this thread is working for, if any and if we can tell."""
    if Loan.carried:
        return torch._C._get_obj_in_tls(_KEY) if torch._C._is_key_in_tls(_KEY) else None
    if torch._C._current_graph_task_id() == -1:
        return None
    loans = list(_open)
    return loans[0] if len({id(loan.values) for loan in loans}) == 1 else None


def _lent_values() -> Values | None:
    if not _open:
        return None
    if (loan := _loan()) is not None:
        return loan.values
    if torch._C._current_graph_task_id() == -1:
        return None
    return _unowned.setdefault(get_ident(), {})


# For engine threads while several callers are in backward and torch cannot say whose task it is.
_unowned: dict[int, Values] = {}


def caller_is_compiling() -> bool:
    """Whether this is a backward pass for a thread that holds Dynamo's compile lock."""
    loan = _loan() if _open else None
    return loan is not None and loan.compiling and loan.values is current()


def apply(target: Target) -> None:
    Loan.carried = hasattr(torch._C, "_remove_obj_from_tls")
    if target.has("_engine_run_backward"):
        target.other(target.get("graph")).edit("_engine_run_backward", wrap_body(_LEND), Loan=Loan)
    else:
        target.edit_naming("run_backward", wrap_body(_LEND), Loan=Loan)
    lenders.append(_lent_values)
    target.on_undo(lambda: lenders.remove(_lent_values))
