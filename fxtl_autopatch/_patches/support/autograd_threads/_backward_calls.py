"""An autograd thread runs the nodes of many callers' backward passes, and would see none of their
state. This tells it which call of backward it is working for, and gives it a copy of that caller's
values.
"""

import contextvars
from threading import Thread
from typing import Any

import torch

from fxtl_autopatch._compiler.compile_lock import DYNAMO
from fxtl_autopatch._state.slots import copy_for_helper, discard
from fxtl_autopatch._state.threads import CALLERS_CONTEXT, Values, get_ident, local, this_thread

_KEY = "fxtl_autopatch"
_C = torch._C
# The engine carries this store along with each task. Before an entry could be removed, references
# to one were miscounted, so there a hook on the first nodes tells whose task it is.
_CARRIED = hasattr(_C, "_remove_obj_from_tls")

_by_task: dict[int, "BackwardCall"] = {}
_by_root: dict[object, "BackwardCall"] = {}  # for a root's earlier hooks, which run before ours


class BackwardCall:
    def __init__(self, outputs: Any) -> None:
        self.thread, self.values = get_ident(), local.values
        # The caller goes on to run the CPU's nodes, and what it does there is its own business.
        self.snapshot, self.context = self.values.copy(), contextvars.copy_context()
        self.helpers: dict[int, Values] = {}
        self.intra_op_threads = torch.get_num_threads()
        # A device's thread may be waiting for the compile lock, so its holder must not need one.
        self.kept_here = DYNAMO.is_mine() and _C._is_multithreading_enabled()
        if self.kept_here:
            _C._set_multithreading_enabled(False)
        if _CARRIED:
            self.outer = _current()
            _C._stash_obj_in_tls(_KEY, self)
        else:
            self.task, self.hooks = -1, {}
            # Only where an engine thread can run it, for compiled autograd would trace a hook. An
            # engine thread runs its own calls, such as the one that traces a joint graph.
            on_engine = _C._is_multithreading_enabled() or values_of_task(this_thread())
            if on_engine and type(outputs) is tuple:
                with _C.DisableTorchFunction():
                    roots = {getattr(o, "grad_fn", getattr(o, "node", None)) for o in outputs}
                self.hooks = {root: root.register_prehook(self.claim) for root in roots if root}
                _by_root.update(dict.fromkeys(self.hooks, self))

    def claim(self, gradients: object = None) -> None:
        task = _C._current_graph_task_id()
        if self.task == -1 and _by_task.setdefault(task, self) is self:
            self.task = task

    def end(self) -> None:
        if self.kept_here:
            _C._set_multithreading_enabled(True)
        if not _CARRIED:
            for root, hook in self.hooks.items():
                hook.remove()
                _by_root.pop(root, None)
            _by_task.pop(self.task, None)
        elif self.outer is None:
            _C._remove_obj_from_tls(_KEY)
        else:
            _C._stash_obj_in_tls(_KEY, self.outer)
        for values in self.helpers.values():
            discard(values)

    def add_helper(self, thread: int) -> Values:
        # OpenMP keeps the count for each thread, and compiled code is guarded on it.
        if torch.get_num_threads() != self.intra_op_threads:
            torch.set_num_threads(self.intra_op_threads)
        self.helpers[thread] = {CALLERS_CONTEXT: self.context} | copy_for_helper(self.snapshot)
        return self.helpers[thread]


def _current() -> BackwardCall | None:
    if _CARRIED:
        return _C._get_obj_in_tls(_KEY) if _C._is_key_in_tls(_KEY) else None
    task = _C._current_graph_task_id()
    if task not in _by_task and (call := _by_root.get(_C._current_autograd_node())):
        call.claim()
    return _by_task.get(task)


def values_of_task(thread: Thread | None) -> Values | None:
    """For a thread of the engine's: its copy of the values of the thread that called backward."""
    if thread is not None or (call := _current()) is None:
        return None
    if (ident := get_ident()) == call.thread:
        return call.values  # type: ignore[no-any-return]
    return call.helpers.get(ident) or call.add_helper(ident)
