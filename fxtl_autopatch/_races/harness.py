"""Holds one thread still inside PyTorch while another works. Events only, and no sleeps."""

import threading
from collections.abc import Callable
from os.path import dirname
from pkgutil import iter_modules
from typing import Any, NamedTuple, TypeVar

import torch
from torch._dynamo import convert_frame

from .._patches import PATCHES
from .._state.callers import programs
from .._state.locks import Lock

TIMEOUT = 90  # seconds; only a hang gets this far

# Faults of stock PyTorch's that many scenarios share.
NESTED = "using FX to symbolically trace"
FOREIGN_TRACER = "module is not installed as a submodule"
METRICS = "have already been set in the current context|RuntimeError: Previous Traceback"

Work = Callable[[], Any]
W = TypeVar("W", bound=Work)


class Scenario(NamedTuple):
    patch: str  # the one that it is about
    run: Work
    fault: str  # a pattern for what goes wrong without the patch; empty if nothing does


SCENARIOS: dict[str, Scenario] = {}
remarks: set[str] = set()  # on what the running scenario could not judge


def scenario(patch: str, fault: str = "", *, name: str = "") -> Callable[[W], W]:
    def register(function: W) -> W:
        SCENARIOS[name or function.__name__] = Scenario(patch, function, fault)
        return function

    return register


class Enough(BaseException):
    """Ends a piece of work before it needs something that may not be installed."""


class Fault(Exception):
    """The scenario saw something that a thread running alone would not have."""


class Skip(Exception):
    """This torch lacks what the scenario uses."""


def expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise Fault(otherwise)


def need(owner: object, name: str) -> Any:
    if not hasattr(owner, name):
        raise Skip(f"this torch has no {name}")
    return getattr(owner, name)


def wait(event: threading.Event) -> None:
    expect(event.wait(TIMEOUT), "a thread hung")


class Worker(threading.Thread):
    def __init__(self, work: Work) -> None:
        super().__init__(daemon=True)
        self.work = work
        self.value: Any = None
        self.error: BaseException | None = None
        self.waited = False  # for a compile lock
        self.still = threading.Event()  # at a gate, at a compile lock, or finished
        self.start()

    def run(self) -> None:
        try:
            self.value = self.work()
        except BaseException as error:
            self.error = error
        self.still.set()

    def result(self) -> Any:
        self.join(TIMEOUT)
        expect(not self.is_alive(), "a thread hung")
        if self.error is not None:
            raise self.error
        return self.value


class Gate:
    """Holds the first Worker that stops at it until it is opened."""

    def __init__(self, *, armed: bool = True) -> None:
        self.armed, self.reached, self.opened = armed, False, threading.Event()

    def stop(self) -> None:
        worker = threading.current_thread()
        if self.armed and not self.reached and isinstance(worker, Worker):
            self.reached = True
            worker.still.set()
            wait(self.opened)


def _tell_of_waiting() -> None:
    if isinstance(worker := threading.current_thread(), Worker):
        worker.waited = True
        worker.still.set()


class _WatchedLock:
    """Dynamo's lock, made to tell when a Worker has to wait for it."""

    def __init__(self, lock: Any) -> None:
        self._lock = lock

    def __getattr__(self, name: str) -> Any:
        return getattr(self._lock, name)

    def __enter__(self) -> None:
        if not self._lock.acquire(blocking=False):
            _tell_of_waiting()
            expect(self._lock.acquire(timeout=TIMEOUT), "the compile lock was never released")

    def __exit__(self, *error: object) -> None:
        self._lock.release()


programs.update(f"{patch.package}.race" for patch in PATCHES.values())
programs.update(f"{__package__}.{module.name}" for module in iter_modules([dirname(__file__)]))
convert_frame.compile_lock = _WatchedLock(convert_frame.compile_lock)
Lock.note_wait = lambda self: _tell_of_waiting()  # type: ignore[method-assign]


def start(work: Work, gate: Gate | None = None) -> Worker:
    """Run `work` in a thread until it can go no further, which must be at `gate` if given."""
    worker = Worker(work)
    wait(worker.still)
    if gate is not None and not gate.reached:
        worker.result()
        raise Fault("the thread never came to its gate")
    return worker


def during(gate: Gate, held: Work, other: Work, *, may_wait: bool = False) -> tuple[Any, Any]:
    """Run `other` from start to end while `held` is stopped at the gate."""
    first = start(held, gate)
    second = start(other)
    gate.opened.set()
    value = second.result()
    expect(may_wait or not second.waited, "a warm or eager call had to wait for the other thread")
    return first.result(), value


def crossed(make_a: Callable[[Gate], Work], make_b: Callable[[Gate], Work]) -> tuple[Any, Any]:
    """A enters, B enters, A leaves, B leaves: the order that save-and-restore cannot survive."""
    gate_a, gate_b = Gate(), Gate()
    work_a, work_b = make_a(gate_a), make_b(gate_b)
    a, b = start(work_a, gate_a), start(work_b)
    gate_a.opened.set()
    try:
        value = a.result()
    finally:
        gate_b.opened.set()
    return value, b.result()


class Counting:
    """A backend that counts its compiles and the runs of its graphs."""

    def __init__(self, gate: Gate | None = None) -> None:
        self.gate = gate
        self.graphs: list[Any] = []
        self.runs: list[Any] = []

    def __call__(self, graph: Any, inputs: object) -> Callable[..., Any]:
        self.graphs.append(graph)
        if self.gate is not None:
            self.gate.stop()

        def run(*args: Any) -> Any:
            self.runs.append(graph)
            return graph.forward(*args)

        return run


def same(got: object, wanted: object) -> bool:
    return type(got) is torch.Tensor and bool(torch.equal(got, wanted))


def targets(graph: Any) -> list[str]:
    return [str(node.target) for node in graph.nodes if node.op.startswith("call")]
