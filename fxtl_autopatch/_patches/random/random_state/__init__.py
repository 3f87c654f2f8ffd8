"""A compile makes other threads repeat their random numbers. It saves the generators and puts them
back when it ends, to hide its own draws.

That rewinds them under every other thread: dropout masks repeat, seeds are lost, and checkpointing
recomputes with the wrong mask. Now a compile beside other threads draws from copies of torch's
generators and of Python's, which are dropped when it ends.
"""

import random
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from fxtl_autopatch._patches.random import _cpu_functions, _gpu_functions
from fxtl_autopatch._patches.random.random_state import _python_draws as python_draws
from fxtl_autopatch._patches.random.random_state._python_draws import copy_in_use, running_user_code
from fxtl_autopatch._random import access
from fxtl_autopatch._random.devices import CPU, gpus_started
from fxtl_autopatch._random.lookup import find, holder, load
from fxtl_autopatch._rewrite.edits import prologue, substitute, surround, within, wrap_body
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state.namespaces import attributes_of

PATCH = Patch("a compile rewinding other threads' random numbers", counts=True)

# Torch saves the current GPU's generator, which may well be another thread's.
_UNLESS_ON_COPIES = surround(
    "torch.cuda.set_rng_state()", by="if _fxtl_copy_in_use.get() is None: BODY"
)
PATCH.step("torch.random")(_cpu_functions.seeds_and_states)
PATCH.step("torch.cuda.random")(_gpu_functions.readers_and_writers)


@contextmanager
def _compiling() -> Iterator[None]:
    """Torch's own save and restore then act on the copies."""
    uses = (stream := find(holder(), CPU)).uses
    with access.on_copies(), python_draws.with_a_copy():
        yield
    PATCH.prevented += stream.uses != uses


@PATCH.step("torch._dynamo.convert_frame")
def frames(target: Target) -> None:
    edits = [_UNLESS_ON_COPIES, within("_fxtl_compiling()", of="_fn")]
    if target.source.mentions("random.setstate"):
        edits.append(surround("random.setstate()", by="if _fxtl_copy_in_use.get() is None: BODY"))
    else:
        skipping = wrap_body("try:\n    BODY\nfinally:\n    _fxtl_skip_next_rewind()")
        target.provide(skip_next_rewind=python_draws.skip_next_rewind)
        target.edit("CatchErrorsWrapper.__call__", skipping)
        target.declare("random.__class__", "has properties at the end of a compile")
    target.edit("preserve_global_state", *edits, compiling=_compiling, copy_in_use=copy_in_use)


@contextmanager
def _on_gpus(values: Iterable[object], preserving: AbstractContextManager[None]) -> Iterator[None]:
    with preserving:
        _copy_gpus(values)
        yield


def _naming_gpus(target: Target, values: str) -> None:
    """Tells preserve_rng_state() which GPUs the code inside it runs on."""
    edit = substitute("preserve_rng_state()", by=f"_fxtl_on_gpus({values}, HERE)")
    target.edit_naming("preserve_rng_state", edit, on_gpus=_on_gpus)


@PATCH.step("torch._inductor.compile_fx")
def warm_ups(target: Target) -> None:
    edit = substitute("dynamo_utils.preserve_rng_state()", by="_fxtl_on_gpus(new_inputs, HERE)")
    target.edit("cudagraphify", edit, on_gpus=_on_gpus)


@PATCH.step("torch._inductor.cudagraph_trees")
def captures(target: Target) -> None:
    _naming_gpus(target, "[torch.device('cuda', self.device)]")


@PATCH.step("torch._dynamo.utils")
def backends(target: Target) -> None:
    edits = _UNLESS_ON_COPIES, within("_fxtl_compiling()")
    target.edit("preserve_rng_state", *edits, compiling=_compiling, copy_in_use=copy_in_use)
    target.edit("run_node", within("_fxtl_user_code(node.target)"), user_code=running_user_code)
    when = "draws from a copy in a thread whose compile runs user code, beside other threads"
    target.declare("random._inst", when)
    target.declare("random.__class__", when)


@PATCH.step("torch._dynamo.variables.nn_module")
def lazy_modules(target: Target) -> None:
    edit = surround("mod._infer_parameters()", by="with _fxtl_user_code(): BODY")
    target.edit("initialize_lazy_module", edit, user_code=running_user_code)


@PATCH.step("torch._dynamo.variables.functions")
def constants(target: Target) -> None:
    edit = surround("res = fn()", by="with _fxtl_user_code(fn): BODY")
    target.edit("invoke_and_store_as_constant", edit, user_code=running_user_code)


@PATCH.step("torch._dynamo.symbolic_convert")
def imports(target: Target) -> None:
    edit = surround("value = __import__()", by="with _fxtl_user_code(): BODY")
    target.edit("InstructionTranslatorBase.IMPORT_NAME", edit, user_code=running_user_code)


@PATCH.step("torch._dynamo.output_graph")
def graphs(target: Target) -> None:
    running = within("_fxtl_running_backend(self.compiler_fn)")
    target.provide(running_backend=python_draws.running_backend)
    target.edit("OutputGraph.call_user_compiler", running)
    values = "node.meta.get('example_value') for node in gm.graph.nodes"
    saving = prologue(f"_fxtl_copy_gpus({values})")
    target.edit("OutputGraph.call_user_compiler", saving, copy_gpus=_copy_gpus)


def _copy_gpus(values: Iterable[object]) -> None:
    """A backend may run the graph, and a C++ extension in it draws from torch's own generator."""
    if gpus_started() and not torch.cuda.is_current_stream_capturing():
        with torch._C.DisableTorchFunction():
            for value in values:
                device: Any = value.device if isinstance(value, torch.Tensor) else value
                if type(device) is torch.device and device.type == "cuda":
                    load(device.index)


@PATCH.step("torch._dynamo.variables.user_defined")
def example_values(target: Target) -> None:
    """Dynamo calls random.random() and its kin once while it traces them, for an example."""
    calls = "example_value = fn()", "example_value = self.value()"
    call = "example_value = _fxtl_from_a_copy({})(*args, **kwargs)"
    drawing = "fn" if target.has_feature("call_random_fn", since=(2, 6)) else "self.value"
    edit = surround(*calls, by=call.format(drawing))
    target.edit_naming("random_calls", edit, from_a_copy=_from_a_copy)


def _from_a_copy(draw: Any) -> Any:
    copy = copy_in_use.get()
    is_shared = copy is not None and getattr(draw, "__self__", None) is random._inst
    return getattr(copy, draw.__name__) if is_shared else draw


@PATCH.step("torch._functorch.aot_autograd")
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
    cuda = attributes_of(torch.cuda)
    before = cuda.set_rng_state
    try:
        cuda.set_rng_state = lambda *args: None
        yield
    finally:
        cuda.set_rng_state = before
