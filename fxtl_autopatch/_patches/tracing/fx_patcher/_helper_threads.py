"""Lets a thread that a traced `forward` hands work to take part in the trace, as on stock.

A helper is a task that the tracing thread gives to a pool, or a thread or a module call that
is given one of the trace's Proxies. Only a user's trace has any: make_fx shows no Proxy to anyone.
"""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import islice
from threading import Thread
from typing import Any

import torch

from fxtl_autopatch._state import helpers
from fxtl_autopatch._state.blocks import Block
from fxtl_autopatch._state.jobs import Job
from fxtl_autopatch._state.slots import Slot, copy_for_helper
from fxtl_autopatch._state.threads import Values, current, local

_traces: dict[int, "Trace"] = {}  # by the id of the tracer
enrolled = Slot(())  # the values of the threads that are to take part in this thread's trace


class Trace:
    """One call of `Tracer.trace`, and the threads that take part in it."""

    def __init__(self, tracer: object) -> None:
        self._tracer, self._values = id(tracer), current()
        self._helpers: dict[int, tuple[Values, Values]] = {}  # their values, and how they began
        self._block: Block | None = None
        self._outsiders: dict[int, Values] = {}  # threads, not helpers, that gave it a tensor
        self._attributes: set[str] = set()
        proxy_tensor = sys.modules.get("torch.fx.experimental.proxy_tensor")
        self.by_user = not isinstance(tracer, getattr(proxy_tensor, "PythonKeyTracer", ()))

    def begin(self, root: Any) -> None:
        if self.by_user:
            self._attributes = set(getattr(root, "__dict__", ()))
            self._block = helpers.running_helpers_in(self._joined_by_tasks)
            _traces[self._tracer] = self

    def end(self) -> None:
        if self._block is not None:
            self._block.close()
            _traces.pop(self._tracer, None)
            # A thread that is still at work goes on as one that never took part.
            for values, given in list(self._helpers.values()):
                for key, value in given.items():
                    if type(key) is Slot and values.get(key) is value:
                        del values[key]

    def checked(self, graph: Any, root: Any, trace_again: Callable[[], Any]) -> Any:
        """An outsider's tensor may come from a real parameter, which must not become a constant.
        So the trace is repeated, and this time those threads see Proxies for parameters."""
        if not self._outsiders or enrolled.get() or not isinstance(root, torch.nn.Module):
            return graph
        for name in vars(root).keys() - self._attributes:
            if name.startswith("_tensor_constant"):
                delattr(root, name)
        with enrolled.set_to(tuple(self._outsiders.values())):
            return trace_again()

    def values_for_helper(self) -> Values:
        values = copy_for_helper(self._values)
        self._helpers[id(values)] = values, values.copy()
        return values

    def _joined_by_tasks(self, helper: Job) -> AbstractContextManager[None]:
        return self.joined() if helper.is_task else nullcontext()

    @contextmanager
    def joined(self) -> Iterator[None]:
        if self not in list(_traces.values()):  # the trace is over
            yield
            return
        values = self.values_for_helper()
        try:
            with helpers.lent(values):
                yield
        finally:
            del self._helpers[id(values)]


def note_argument(tracer: object, value: object) -> None:
    if type(value) is torch.Tensor and (trace := _traces.get(id(tracer))):
        values = current()
        if values is not trace._values and id(values) not in trace._helpers:
            trace._outsiders[id(values)] = values


def values_of_new_thread(thread: Thread | None) -> Values | None:
    """For a thread that was started with a Proxy, as an argument or in its target's closure."""
    if not _traces or thread is None:
        return None
    target, *given = (getattr(thread, name, None) for name in ("_target", "_args", "_kwargs"))
    trace = trace_of([*given, gc.get_referents(*getattr(target, "__closure__", None) or ())])
    if trace is None:
        return None
    local.values = values = trace.values_for_helper()
    return values


def trace_of(value: object, depth: int = 4) -> Trace | None:
    """The trace that a Proxy in `value` belongs to."""
    kind = type(value)
    if issubclass(kind, torch.fx.Proxy):
        return _traces.get(id(vars(value).get("tracer")))
    if depth and _traces and issubclass(kind, (tuple, list, dict)):
        container: Any = value
        # The first few will do, and another thread should not pay for having long lists.
        items = dict.values(container) if issubclass(kind, dict) else container
        try:
            items = list(islice(items, 32))
        except RuntimeError:  # another thread is changing it
            return None
        for item in items:
            if type(item) is not torch.Tensor and (trace := trace_of(item, depth - 1)):
                return trace
    return None
