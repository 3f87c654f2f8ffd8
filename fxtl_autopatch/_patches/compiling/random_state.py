"""A compile saves the random generators and puts them back when it ends.

That rewinds them under every other thread: dropout masks repeat, seeds are lost, and checkpointing
recomputes with the wrong mask. The restore is there to hide the compiler's own draws. So it happens

- where this thread is known to have drawn, and for the GPU that the graph runs on;
- otherwise only if no other thread has run, since then the draws can only be a backend's.
"""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..._rewrite.edits import prologue, substitute, surround, within, wrap_body
from ..._rewrite.target import Target
from ..._state.namespaces import view_of
from ..._state.slots import Slot, Tally
from ..._torch import generators
from ..._torch.callers import calling_module
from ..._torch.clocks import Stopwatch

Setter = Callable[[Any], object]

_ALL = ("python", "cpu", "cuda")
# These two put preserve_rng_state() around a whole compile. Anyone else is about to draw.
_COMPILERS = ("torch._functorch.aot_autograd", "torch._inductor.compile_fx")
_RESTORES = (
    substitute("torch.random.set_rng_state", by="_fxtl_scope.cpu(HERE)"),
    substitute("torch.cuda.set_rng_state", by="_fxtl_scope.cuda(HERE)"),
)

_scope = Slot(None)
_left_alone = Tally()


class Scope:
    """A stretch of compiling, after which stock PyTorch restores the generators."""

    def __init__(self, drawn: tuple[str, ...] = ()) -> None:
        self.outer: Scope | None = _scope.get()
        self.drawn = set(drawn)
        self.gpus: set[int] = self.outer.gpus if self.outer else set()  # those of the graph
        self.spare: random.Random | None = None
        self.stopwatch: Stopwatch = self.outer.stopwatch if self.outer else Stopwatch()

    def __enter__(self) -> "Scope":
        _scope.set(self)
        return self

    def __exit__(self, *error: object) -> None:
        _scope.set(self.outer)

    def _restoring(self, kind: str, setter: Setter, moved: Callable[[Any], bool]) -> Setter:
        def restore(state: Any) -> None:
            if kind in self.drawn:
                setter(state)
            elif moved(state):
                if self.stopwatch.others_ran():
                    _left_alone.meetings += 1
                else:
                    setter(state)

        return restore

    def python(self, setter: Setter) -> Setter:
        return self._restoring("python", setter, lambda state: state != random.getstate())

    def cpu(self, setter: Setter) -> Setter:
        if generators.per_thread:
            return setter
        return self._restoring("cpu", setter, lambda s: generators.moved(torch.get_rng_state, s))

    def cuda(self, setter: Setter) -> Setter:
        """Torch saves the current device's generator, which may well be another thread's."""
        if self.gpus and torch.cuda.current_device() in self.gpus:
            return setter
        read = torch.cuda.get_rng_state
        return self._restoring("cuda", setter, lambda state: generators.moved(read, state))


def _preserving() -> Scope:
    if calling_module() not in _COMPILERS:
        return Scope(_ALL)
    return Scope(() if _scope.get() else ("cuda",))  # outside Dynamo, nobody has seen the graph


def _note_draws(*kinds: str) -> None:
    """The innermost scope restores torch's generators. Python's may be left to an outer one."""
    if scope := _scope.get():
        scope.drawn.update(kinds)
    while scope and "python" in kinds:
        scope.drawn.add("python")
        scope = scope.outer


def frames(target: Target) -> None:
    target.provide(Scope=Scope, around_callback=_around_callback, getstate=random.getstate)
    edits = [*_RESTORES, within("_fxtl_Scope() as _fxtl_scope", of="_fn")]
    if target.source.mentions("random.setstate"):
        edits.append(substitute("random.setstate", by="_fxtl_scope.python(HERE)"))
    else:
        target.edit(
            "CatchErrorsWrapper.__call__",
            surround(
                "with compile_lock: ...", by="with compile_lock, _fxtl_around_callback(): BODY"
            ),
            wrap_body(
                "_fxtl_saved = _fxtl_getstate()\nBODY", returning="_fxtl_keep(HERE, _fxtl_saved)"
            ),
            keep=_keep_python_state,
        )
    target.edit("preserve_global_state", *edits)
    target.count(_left_alone)


@contextmanager
def _around_callback() -> Iterator[None]:
    state = random.getstate()
    with Scope() as scope:
        try:
            yield
        finally:
            scope.python(random.setstate)(state)


def _keep_python_state(result: Any, saved: object) -> Any:
    state = random.getstate()
    if state != saved and result.guarded_code is not None:
        result.guarded_code = _GuardedCode(result.guarded_code, state)
    return result


class _GuardedCode:
    """Newer versions rewind Python's generator from C++ after the callback, and then file the
    code that it returned. Their first look at that code brings the generator forward again."""

    def __init__(self, real: object, state: Any) -> None:
        self._real, self._state = real, state

    def __getattr__(self, name: str) -> Any:
        if self._state is not None:
            random.setstate(self._state)
            self._state = None
        return getattr(self._real, name)


def backends(target: Target) -> None:
    scope = within("_fxtl_preserving() as _fxtl_scope")
    target.edit("preserve_rng_state", *_RESTORES, scope, preserving=_preserving)
    _runs_user_code(target, "get_real_value")


def _runs_user_code(target: Target, function: str) -> None:
    target.edit(function, prologue(f"_fxtl_note_draws(*{_ALL})"), note_draws=_note_draws)


def lazy_modules(target: Target) -> None:
    edit = surround("mod._infer_parameters()", by=f"_fxtl_note_draws(*{_ALL})\nBODY")
    target.edit("initialize_lazy_module", edit, note_draws=_note_draws)


def constants(target: Target) -> None:
    _runs_user_code(target, "invoke_and_store_as_constant")


def cuda_graphs(target: Target) -> None:
    """Recording one runs the model."""
    edit = surround("compiled_fn = cudagraphify_fn()", by=f"_fxtl_note_draws(*{_ALL[1:]})\nBODY")
    target.edit("cudagraphify", edit, note_draws=_note_draws)


def graph_devices(target: Target) -> None:
    edit = prologue("_fxtl_note_gpus(gm)")
    target.edit("OutputGraph.call_user_compiler", edit, note_gpus=_note_gpus)


def _note_gpus(module: Any) -> None:
    if (scope := _scope.get()) and torch.cuda.is_initialized():
        with torch._C.DisableTorchFunction():
            values = (node.meta.get("example_value") for node in module.graph.nodes)
            tensors = (value for value in values if isinstance(value, torch.Tensor))
            scope.gpus.update(t.device.index for t in tensors if t.device.type == "cuda")


def example_tensors(target: Target) -> None:
    """The inputs that Inductor makes up for benchmarking."""
    edit = substitute("torch.randn()", "torch.randn_like()", by="_fxtl_drawn(HERE)")
    target.edit_naming("randn", edit, drawn=_drawn)


def _drawn(tensor: Any) -> Any:
    if _scope.get():
        _note_draws(tensor.device.type)
    return tensor


def example_values(target: Target) -> None:
    """Dynamo calls random.random() and its kin once while it traces them, for an example."""
    calls = "example_value = fn()", "example_value = self.value()"
    call = "example_value = _fxtl_from_a_copy({})(*args, **kwargs)"
    drawing = "fn" if target.has_feature("call_random_fn", since=(2, 6)) else "self.value"
    edit = surround(*calls, by=call.format(drawing))
    target.edit_naming("random_calls", edit, from_a_copy=_from_a_copy)


def _from_a_copy(draw: Any) -> Any:
    """The same numbers, from a copy of Python's generator that nobody needs to put back."""
    scope = _scope.get()
    if scope is None or getattr(draw, "__self__", 0) is not random._inst:
        return draw
    if scope.spare is None:
        scope.spare = random.Random(0)
        scope.spare.setstate(random.getstate())
    return getattr(scope.spare, draw.__name__)


def cuda_setter(target: Target) -> None:
    """AOTAutograd turns torch.cuda.set_rng_state into a no-op, which others' checkpoints need."""
    edit = substitute(
        'patch("torch.cuda.set_rng_state", lambda *args: None)', by="_fxtl_no_cuda_setter()"
    )
    target.edit_naming("preserve_rng_state", edit, no_cuda_setter=_no_cuda_setter)
    target.declare("torch.cuda.set_rng_state", "is a dispatching function while AOTAutograd runs")


@contextmanager
def _no_cuda_setter() -> Iterator[None]:
    cuda = view_of(torch.cuda)
    before = cuda.set_rng_state
    try:
        cuda.set_rng_state = lambda *args: None
        yield
    finally:
        cuda.set_rng_state = before
