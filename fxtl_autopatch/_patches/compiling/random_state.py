"""A compile saves the random generators and puts them back when it ends.

That rewinds them under every other thread: dropout masks repeat, seeds are lost, and checkpointing
recomputes with the wrong mask. The restore is there to hide the compiler's own draws. So it happens

- where this thread is known to have drawn, and for the GPU that the graph runs on;
- otherwise only if no other thread has run, since then the draws can only be a backend's.
"""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..._rewrite.edits import prologue, substitute, surround, within
from ..._rewrite.target import Target
from ..._state.namespaces import view_of
from ..._torch.callers import calling_module
from . import python_generator
from .generator_scopes import Scope, innermost, left_alone, note_draws

_ALL = ("python", "cpu", "cuda")
# These two put preserve_rng_state() around a whole compile. Anyone else is about to draw.
_COMPILERS = ("torch._functorch.aot_autograd", "torch._inductor.compile_fx")
_RESTORES = (
    substitute("torch.random.set_rng_state", by="_fxtl_scope.cpu(HERE)"),
    substitute("torch.cuda.set_rng_state", by="_fxtl_scope.cuda(HERE)"),
)


def _preserving() -> Scope:
    if calling_module("torch._dynamo.utils") not in _COMPILERS:
        return Scope(_ALL)
    return Scope(() if innermost.get() else ("cuda",))  # outside Dynamo, nobody has seen the graph


def frames(target: Target) -> None:
    target.provide(Scope=Scope)
    edits = [*_RESTORES, within("_fxtl_Scope() as _fxtl_scope", of="_fn")]
    if target.source.mentions("random.setstate"):
        edits.append(substitute("random.setstate", by="_fxtl_scope.python(HERE)"))
    else:
        python_generator.apply(target)
    target.edit("preserve_global_state", *edits)
    target.count(left_alone)


def backends(target: Target) -> None:
    scope = within("_fxtl_preserving() as _fxtl_scope")
    target.edit("preserve_rng_state", *_RESTORES, scope, preserving=_preserving)
    _runs_user_code(target, "get_real_value")


def _runs_user_code(target: Target, function: str) -> None:
    target.edit(function, prologue(f"_fxtl_note_draws(*{_ALL})"), note_draws=note_draws)


def lazy_modules(target: Target) -> None:
    edit = surround("mod._infer_parameters()", by=f"_fxtl_note_draws(*{_ALL})\nBODY")
    target.edit("initialize_lazy_module", edit, note_draws=note_draws)


def constants(target: Target) -> None:
    _runs_user_code(target, "invoke_and_store_as_constant")


def cuda_graphs(target: Target) -> None:
    """Recording one runs the model."""
    edit = surround("compiled_fn = cudagraphify_fn()", by=f"_fxtl_note_draws(*{_ALL[1:]})\nBODY")
    target.edit("cudagraphify", edit, note_draws=note_draws)


def graph_devices(target: Target) -> None:
    edit = prologue("_fxtl_note_gpus(gm)")
    target.edit("OutputGraph.call_user_compiler", edit, note_gpus=_note_gpus)


def _note_gpus(module: Any) -> None:
    if (scope := innermost.get()) and torch.cuda.is_initialized():
        with torch._C.DisableTorchFunction():
            values = (node.meta.get("example_value") for node in module.graph.nodes)
            tensors = (value for value in values if isinstance(value, torch.Tensor))
            scope.gpus.update(t.device.index for t in tensors if t.device.type == "cuda")


def example_tensors(target: Target) -> None:
    """The inputs that Inductor makes up for benchmarking."""
    edit = substitute("torch.randn()", "torch.randn_like()", by="_fxtl_drawn(HERE)")
    target.edit_naming("randn", edit, drawn=_drawn)


def _drawn(tensor: Any) -> Any:
    if innermost.get():
        note_draws(tensor.device.type)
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
    scope = innermost.get()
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
