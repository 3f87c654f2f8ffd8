"""Threads that share one generator spoil each other's seeds and dropout masks.

Now a thread that seeds has a stream of its own, and fork_rng and a checkpoint's recompute rewind
nobody else. `_streams/` holds the mechanism, and this module connects it to torch.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from ..._rewrite.edits import require, substitute, surround, wrap_body
from ..._rewrite.target import Target
from ..._state import helpers, shared_changes
from ..._streams import forks, routing
from ..._streams.own_streams import OwnStreams
from ..._streams.tapes import Tape
from . import generator_functions, gpu_generators

_policy = OwnStreams()


@contextmanager
def _forking(enabled: bool) -> Iterator[None]:
    if enabled and routing.others_exist():
        routing.policy.watch()
    with routing.detour() if enabled else nullcontext():
        yield


def seeds(target: Target) -> None:
    generator_functions.route(target)
    forking = wrap_body("with _fxtl_forking(enabled and device_type != 'meta'): BODY")
    target.edit("fork_rng", require("enabled"), require("device_type"), forking, forking=_forking)
    target.change(*shared_changes.assignment(routing, "policy", _policy))
    target.change(*shared_changes.assignment(helpers, "listener", _policy))
    for wrappers in (helpers.STARTS, helpers.SUBMITS, helpers.WAITS):
        for name in wrappers.names():
            target.declare(name, "has a call-through wrapper from the first seed or checkpoint on")
    target.change(forks.turn_on, forks.turn_off)
    target.count(routing.kept_apart)


gpus = gpu_generators.route


def _recording(tape: Tape | None) -> AbstractContextManager[None]:
    return nullcontext() if tape is None else tape.recording()


def _replaying(tape: Tape | None, devices: list[int]) -> AbstractContextManager[None]:
    return nullcontext() if tape is None else tape.replaying_gpus(devices)


def checkpoints(target: Target) -> None:
    target.provide(Tape=Tape, recording=_recording, replaying=_replaying)
    saving = "_fxtl_tape.saving_devices(device_module, lambda: HERE)"
    fork = "with torch.random.fork_rng(): ..."
    # A checkpoint from before a late install() has no tape.
    saved, tape = "getattr(ctx, '_fxtl_tape', None)", "_fxtl_tape if preserve_rng_state else None"
    target.edit(
        "CheckpointFunction.forward",
        require("preserve_rng_state"),
        surround(
            "ctx.fwd_cpu_state = torch.get_rng_state()", by="BODY\nctx._fxtl_tape = _fxtl_Tape()"
        ),
        substitute("get_device_states()", by=f"ctx.{saving}"),
        surround("outputs = run_function()", by=f"with _fxtl_recording({saved}): BODY"),
    )
    target.edit(
        "CheckpointFunction.backward",
        surround("torch.set_rng_state()", by=f"BODY\nif {saved}: ctx._fxtl_tape.replay()"),
        surround(fork, by=f"with _fxtl_replaying({saved}, rng_devices): BODY"),
    )

    name = "_checkpoint_without_reentrant_generator"
    target.edit(
        f"{name}_impl" if target.has(f"{name}_impl") else name,
        surround("fwd_cpu_state = torch.get_rng_state()", by="BODY\n_fxtl_tape = _fxtl_Tape()"),
        substitute("get_device_states()", by=saving),
        surround("with _checkpoint_hook(new_frame): ...", by=f"with _fxtl_recording({tape}): BODY"),
        surround("torch.set_rng_state(fwd_cpu_state)", by="BODY\n_fxtl_tape.replay()"),
        surround(fork, by=f"with _fxtl_replaying({tape}, rng_devices): BODY"),
    )


def _as_one_draw(read_and_draw: Callable[[], Any]) -> Any:
    if not routing.others_exist():
        return read_and_draw()
    routing.start_routing()
    return routing.use(lambda _: read_and_draw())


def _as_one_gpu_draw(swap_and_draw: Callable[[], Any], generator: Any = None) -> Any:
    on_cuda = generator is None or generator.device.type == "cuda"
    if not (on_cuda and routing.route_gpus_if_shared()):
        return swap_and_draw()
    index = torch.cuda.current_device() if generator is None else generator.device.index
    return routing.use_gpu(index, lambda _: swap_and_draw())


def compiled_checkpoints(target: Target) -> None:
    """A compiled graph saves the state before each draw that it will repeat, and rewinds to it."""
    for name in ("run_and_save_rng_state", "run_with_rng_state"):
        target.include(target.get(f"{name}.py_kernels").values())
    saving = substitute("(torch.get_rng_state(), op())", by="_fxtl_as_one_draw(lambda: HERE)")
    target.edit("register_run_and_save_rng_state_op", saving, as_one_draw=_as_one_draw)
    repeating = wrap_body("with _fxtl_detour(): BODY", of="impl_cpu")
    target.edit("register_run_with_rng_state_op", repeating, detour=routing.detour)
    if torch._C._has_cuda:
        _compiled_gpu_checkpoints(target)


def _compiled_gpu_checkpoints(target: Target) -> None:
    target.provide(as_one_gpu_draw=_as_one_gpu_draw)
    saving = "(torch.cuda.get_rng_state(), op())"
    edit = substitute(saving, by="_fxtl_as_one_gpu_draw(lambda: HERE)")
    target.edit("register_run_and_save_rng_state_op", edit)
    as_one = "def _fxtl_body(): BODY\nreturn _fxtl_as_one_gpu_draw(_fxtl_body, {})"
    target.edit("register_run_with_rng_state_op", wrap_body(as_one.format(None), of="impl_cuda"))
    # This operator lends the GPU's generator another state for the length of a draw.
    lending, as_one = "graphsafe_run_with_rng_state", as_one.format("rng_state")
    if target.has("_impl_graphsafe_rng"):
        target.edit("_impl_graphsafe_rng", wrap_body(as_one))
    elif target.has_feature(lending, since=(2, 8)):
        target.include(target.get(f"{lending}.py_kernels").values())
        target.edit(f"register_{lending}_op", wrap_body(as_one, of="impl_cuda"))
