"""Threads that share one generator spoil each other's seeds and dropout masks.

Now a thread that seeds has a stream of its own, and `fork_rng` and a checkpoint's recompute rewind
nobody else. `_random/` holds the mechanism, and these steps connect it to torch.
"""

import weakref
from collections.abc import Callable
from functools import partial
from operator import methodcaller
from typing import Any

import torch

from fxtl_autopatch._patches.random import _cpu_functions, _gpu_functions
from fxtl_autopatch._random import access, forks, kernels
from fxtl_autopatch._random.devices import Stream, device, gpus_started
from fxtl_autopatch._random.lookup import SeedScope, holder, load
from fxtl_autopatch._random.steps import in_a_seed_scope
from fxtl_autopatch._random.turns import TakesTurns
from fxtl_autopatch._rewrite.edits import prologue, require, substitute, surround, wrap_body
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state.shared_changes import assignment
from fxtl_autopatch._state.threads import current_job

PATCH = Patch("threads spoiling each other's seeds and dropout masks", needs=("autograd_threads",))


@PATCH.step("torch.random")
def seeds(target: Target) -> None:
    _cpu_functions.seeds_and_states(target)
    forking = in_a_seed_scope(target, when="enabled and device_type != 'meta'")
    target.edit("fork_rng", require("enabled"), require("device_type"), forking)
    target.listen(TakesTurns())
    target.change(*assignment(access, "seeds_start_streams", True))
    target.change(forks.register, lambda: None)


PATCH.step("torch.cuda.random")(_gpu_functions.readers_and_writers)
PATCH.step("torch.accelerator.random", since=(2, 14))(_gpu_functions.readers)


@PATCH.step("torch.utils.checkpoint")
def checkpoints(target: Target) -> None:
    """A recompute needs no edit: it sets the saved states inside `fork_rng`, and they lead to the
    tape. Only the forward is to be followed."""
    recording = """
if preserve_rng_state:
    with _fxtl_recording({0}fwd_cpu_state, *({0}fwd_device_states if {0}had_device_in_fwd else ())):
        BODY
else:
    BODY
"""
    target.provide(recording=access.recording)
    edit = surround("outputs = run_function()", by=recording.format("ctx."))
    target.has_feature("ctx.fwd_device_states", since=(2, 4))
    target.edit("CheckpointFunction.forward", edit)
    name = "_checkpoint_without_reentrant_generator"
    edit = surround("with _checkpoint_hook(new_frame): ...", by=recording.format(""))
    target.edit(f"{name}_impl" if target.has(f"{name}_impl") else name, edit)


def _saving(read: Callable[[], Any], draw: Callable[[], Any]) -> tuple[Any, Any]:
    """Returns the state that the draw began from, for that may be all that reaches the backward."""
    state = read()
    with access.recording(state) as tape:
        result = draw()
    for (side, drawn, reads), generator in tape.states.items():
        if (side[1], drawn, reads) == (False, 0, 0) and len(generator.get_state()) == len(state):
            tape.keep_with(state := generator.get_state())
    return state, result


def _lending(generator: Any, stock: Callable[[], Any], draw: Callable[[], Any]) -> Any:
    """Torch would lend the GPU's generator this one's state, for all threads, during the draw."""
    if generator.device.type != "cuda" or torch.cuda.is_current_stream_capturing():
        return stock()
    if not access.route_if_others_may_draw():
        return stock()
    index, state = generator.device.index, generator.get_state()
    stream, scope = Stream(index, methodcaller("set_state", state)), SeedScope()
    scope.streams[index], scope.observers = stream, ()
    try:
        scope.begin()
        load(index)
        return draw()
    finally:
        scope.is_over, scope.streams = True, {}
        generator.set_state(stream.clone().get_state())
        load(index)


@PATCH.step("torch._functorch.partitioners")
def compiled_checkpoints(target: Target) -> None:
    """A compiled graph saves the state before each draw that it will repeat, and rewinds to it.
    Only the compiler makes such graphs, so `import torch` need not pay for this."""
    target = target.other("torch._prims.rng_prims")
    for name in ("run_and_save_rng_state", "run_with_rng_state"):
        target.include(target.get(f"{name}.py_kernels").values())
    target.provide(saving=_saving, lending=_lending)
    draw = "lambda: op(*args, **kwargs)"
    for reader, kernel in (("torch.get_rng_state", "cpu"), ("torch.cuda.get_rng_state", "cuda")):
        saving = substitute(f"({reader}(), op())", by=f"_fxtl_saving({reader}, {draw})")
        target.edit("register_run_and_save_rng_state_op", saving)
        repeating = in_a_seed_scope(target, of=f"impl_{kernel}")
        target.edit("register_run_with_rng_state_op", repeating)
    lending = f"def _fxtl_stock(): BODY\nreturn _fxtl_lending(rng_state, _fxtl_stock, {draw})"
    name = "graphsafe_run_with_rng_state"
    if target.has("_impl_graphsafe_rng"):
        target.edit("_impl_graphsafe_rng", wrap_body(lending))
    elif target.has_feature(name, since=(2, 8)):
        target.include(target.get(f"{name}.py_kernels").values())
        target.edit(f"register_{name}_op", wrap_body(lending, of="impl_cuda"))


# The GPU of each CUDA graph. A graph is left out once a replay has shown that it draws nothing.
_drawing_graphs: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()


def _capturing(graph: Any) -> None:
    _drawing_graphs[graph] = index = torch.cuda.current_device()
    if kernels.is_routing and not torch.cuda.is_current_stream_capturing():
        # So that no seed elsewhere touches the generator meanwhile.
        device(index).note_user(current_job(), holder())


def _replay(graph: Any, stock: Callable[[], None]) -> None:
    """A replay reads torch's generator, past every kernel."""
    if not kernels.is_routing or (index := _drawing_graphs.get(graph)) is None:
        return stock()

    def replay(generator: None) -> None:
        offset = place.real.get_offset()
        stock()
        if place.real.get_offset() == offset:
            _drawing_graphs.pop(graph, None)

    if torch.cuda.is_current_stream_capturing():
        return stock()
    access.draw(place := device(index), index, replay, id(graph), ())


def _graphs(kind: str, target: Target) -> None:
    if torch._C._has_cuda:
        target.provide(partial=partial, capturing=_capturing, replay=_replay)
        target.edit(f"{kind}.capture_begin", prologue("_fxtl_capturing(self)"))
        edit = substitute("super().replay", by="_fxtl_partial(_fxtl_replay, self, HERE)")
        target.edit(f"{kind}.replay", edit)


PATCH.step("torch.cuda.graphs")(partial(_graphs, "CUDAGraph"))
PATCH.step("torch.accelerator.graphs", since=(2, 12))(partial(_graphs, "Graph"))


def _before_an_rnn(weight: Any) -> None:
    """cuDNN's RNNs choose new dropout masks once after each seed, and then draw that choice. If the
    draw had to put this thread's stream in, they would take that for another seed."""
    is_on_a_gpu = kernels.is_routing and getattr(weight, "is_cuda", False) and gpus_started()
    if is_on_a_gpu and not torch.cuda.is_current_stream_capturing():
        access.draw(device(index := weight.device.index), index, lambda _: None, "RNN", ())


@PATCH.step("torch.nn.modules.rnn")
def rnns(target: Target) -> None:
    if torch._C._has_cuda:
        is_due = "self.training and self.dropout and not torch.compiler.is_dynamo_compiling()"
        edit = wrap_body(f"BODY\nif {is_due}: _fxtl_before_an_rnn(self._flat_weights[0])")
        target.edit("RNNBase._update_flat_weights", edit, before_an_rnn=_before_an_rnn)
