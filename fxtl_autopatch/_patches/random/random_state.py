"""A compile saves the random generators and puts them back when it ends, to hide its own draws.

That rewinds them under every other thread: dropout masks repeat, seeds are lost, and checkpointing
recomputes with the wrong mask. Now, beside other threads, a compile draws from copies of the CPU's
generator and of Python's. It puts back only the GPUs that it drew on, or that its graph runs on.
"""

import random
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from ..._rewrite.edits import prologue, substitute, surround, within
from ..._rewrite.target import Target
from ..._state.namespaces import view_of
from ..._streams import routing
from ..._torch.callers import called_by_user
from . import generator_functions, python_generator
from .generator_scopes import Scope, compiling, innermost
from .python_draws import running_user_code

_CUDA_RESTORE = substitute("torch.cuda.set_rng_state", by="_fxtl_scope.cuda(HERE)")


def seeds(target: Target) -> None:
    generator_functions.route(target)
    target.count(routing.kept_apart)


def frames(target: Target) -> None:
    edits = [_CUDA_RESTORE, within("_fxtl_compiling() as _fxtl_scope", of="_fn")]
    if target.source.mentions("random.setstate"):
        edits.append(substitute("random.setstate", by="_fxtl_scope.python(HERE)"))
    else:
        python_generator.apply(target)
    target.edit("preserve_global_state", *edits, compiling=compiling)


def _preserving() -> AbstractContextManager[Scope]:
    """Torch's own draws are seen as they happen, or their GPUs are named beforehand."""
    return compiling(draws_on_current_gpu=called_by_user("torch._dynamo.utils"))


@contextmanager
def _on_gpus(values: Iterable[object], preserving: AbstractContextManager[None]) -> Iterator[None]:
    with preserving:
        _save_gpus(values)
        yield


def _naming_gpus(target: Target, values: str) -> None:
    """Tells preserve_rng_state() which GPUs the code inside it runs on."""
    edit = substitute("preserve_rng_state()", by=f"_fxtl_on_gpus({values}, HERE)")
    target.edit_naming("preserve_rng_state", edit, on_gpus=_on_gpus)


def warm_ups(target: Target) -> None:
    edit = substitute("dynamo_utils.preserve_rng_state()", by="_fxtl_on_gpus(new_inputs, HERE)")
    target.edit("cudagraphify", edit, on_gpus=_on_gpus)


def captures(target: Target) -> None:
    _naming_gpus(target, "[torch.device('cuda', self.device)]")


def backends(target: Target) -> None:
    scope = within("_fxtl_preserving() as _fxtl_scope")
    target.edit("preserve_rng_state", _CUDA_RESTORE, scope, preserving=_preserving)
    _runs_user_code(target, "run_node", "node.target")
    when = "draws from a copy in a thread whose compile runs user code, beside other threads"
    target.declare("random._inst", when)
    target.declare("random.__class__", when)


def _runs_user_code(target: Target, function: str, code: str = "") -> None:
    target.edit(function, within(f"_fxtl_user_code({code})"), user_code=running_user_code)


def lazy_modules(target: Target) -> None:
    edit = surround("mod._infer_parameters()", by="with _fxtl_user_code(): BODY")
    target.edit("initialize_lazy_module", edit, user_code=running_user_code)


def constants(target: Target) -> None:
    edit = surround("res = fn()", by="with _fxtl_user_code(): BODY")
    target.edit("invoke_and_store_as_constant", edit, user_code=running_user_code)


def imports(target: Target) -> None:
    edit = surround("value = __import__()", by="with _fxtl_user_code(): BODY")
    target.edit("InstructionTranslatorBase.IMPORT_NAME", edit, user_code=running_user_code)


def graphs(target: Target) -> None:
    _runs_user_code(target, "OutputGraph.call_user_compiler")
    values = "node.meta.get('example_value') for node in gm.graph.nodes"
    saving = prologue(f"_fxtl_save_gpus({values})")
    target.edit("OutputGraph.call_user_compiler", saving, save_gpus=_save_gpus)


def _save_gpus(values: Iterable[object]) -> None:
    """A backend may run the graph, and a GPU's fused dropout takes no generator to be seen by."""
    if (scope := innermost.get()) and torch.cuda.is_initialized():
        with torch._C.DisableTorchFunction():
            for value in values:
                device: Any = value.device if isinstance(value, torch.Tensor) else value
                if type(device) is torch.device and device.type == "cuda":
                    scope.save_gpu(device.index)


def example_values(target: Target) -> None:
    """Dynamo calls random.random() and its kin once while it traces them, for an example."""
    calls = "example_value = fn()", "example_value = self.value()"
    call = "example_value = _fxtl_from_a_copy({})(*args, **kwargs)"
    drawing = "fn" if target.has_feature("call_random_fn", since=(2, 6)) else "self.value"
    edit = surround(*calls, by=call.format(drawing))
    target.edit_naming("random_calls", edit, from_a_copy=_from_a_copy)


def _from_a_copy(draw: Any) -> Any:
    scope = innermost.get()
    if scope is None or scope.alone or getattr(draw, "__self__", 0) is not random._inst:
        return draw
    return getattr(scope.python_generator(), draw.__name__)


def aot_autograd(target: Target) -> None:
    """AOTAutograd turns torch.cuda.set_rng_state into a no-op, which others' checkpoints need."""
    edit = substitute(
        'patch("torch.cuda.set_rng_state", lambda *args: None)', by="_fxtl_no_cuda_setter()"
    )
    target.edit_naming("preserve_rng_state", edit, no_cuda_setter=_no_cuda_setter)
    _naming_gpus(target, "flat_args" if target.version < (2, 5) else "fake_flat_args")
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
