"""Threads that share one generator spoil each other's seeds and dropout masks.

Now a thread that seeds has a stream of its own, and fork_rng and a checkpoint's recompute rewind
nobody else. `_streams/` holds the mechanism, and this module connects it to torch.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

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


def checkpoints(target: Target) -> None:
    target.provide(Tape=Tape, recording=_recording)
    target.edit(
        "CheckpointFunction.forward",
        require("preserve_rng_state"),
        surround(
            "outputs = run_function()",
            by="ctx._fxtl_tape = _fxtl_Tape() if preserve_rng_state else None\n"
            "with _fxtl_recording(ctx._fxtl_tape): BODY",
        ),
    )
    replay = "BODY\nif hasattr(ctx, '_fxtl_tape'): ctx._fxtl_tape.replay()"
    target.edit("CheckpointFunction.backward", surround("torch.set_rng_state()", by=replay))

    name = "_checkpoint_without_reentrant_generator"
    record = "with _fxtl_recording(_fxtl_tape if preserve_rng_state else None): BODY"
    target.edit(
        f"{name}_impl" if target.has(f"{name}_impl") else name,
        surround("fwd_cpu_state = torch.get_rng_state()", by="BODY\n_fxtl_tape = _fxtl_Tape()"),
        surround("with _checkpoint_hook(new_frame): ...", by=record),
        surround("torch.set_rng_state(fwd_cpu_state)", by="BODY\n_fxtl_tape.replay()"),
    )


def _as_one_draw(read_and_draw: Callable[[], Any]) -> Any:
    if not routing.others_exist():
        return read_and_draw()
    routing.start_routing()
    return routing.use(lambda _: read_and_draw())


def compiled_checkpoints(target: Target) -> None:
    """A compiled graph saves the state before each draw that it will repeat, and rewinds to it."""
    for name in ("run_and_save_rng_state", "run_with_rng_state"):
        target.include(target.get(f"{name}.py_kernels").values())
    saving = substitute("(torch.get_rng_state(), op())", by="_fxtl_as_one_draw(lambda: HERE)")
    target.edit("register_run_and_save_rng_state_op", saving, as_one_draw=_as_one_draw)
    repeating = wrap_body("with _fxtl_detour(): BODY", of="impl_cpu")
    target.edit("register_run_with_rng_state_op", repeating, detour=routing.detour)
