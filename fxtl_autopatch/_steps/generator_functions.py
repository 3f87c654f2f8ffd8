"""`torch.manual_seed` and its kin act on a generator that all threads share. These steps make them
act on the calling thread's streams. Both random_state and random_streams take them.
"""

from functools import partial
from operator import methodcaller
from typing import Any

import torch

from fxtl_autopatch._rewrite.edits import prologue, substitute, surround
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state.jobs import MAIN
from fxtl_autopatch._streams import access
from fxtl_autopatch._streams.devices import (
    CPU,
    EVERY_GPU,
    ON_CPU,
    Key,
    PerGpu,
    Stream,
    gpus_started,
    queued_on_gpus,
)
from fxtl_autopatch._streams.lookup import holder
from fxtl_autopatch._streams.turns import FollowsDetours

_FOLLOWS_DETOURS = FollowsDetours()


def _on_cpu(stock: Any, /, *args: Any) -> Any:
    """Call a method of the CPU's generator, unless the program has put another in its place."""
    name = stock.__name__ if getattr(stock, "__self__", None) is ON_CPU.real else ""
    if name == "initial_seed":
        return access.initial_seed(CPU) if access.is_routing else stock()
    if not name or access.is_stocks_job(CPU):
        return stock(*args)
    if name == "set_state":
        return access.set_state(CPU, *args)
    seed = args[0] if args else torch.Generator().seed()
    stream = access.seed(CPU, methodcaller("manual_seed", seed))
    return seed if not args else stream.generator if stream.stays_out else ON_CPU.real


def _reads_routed(generator: Any) -> bool:
    return generator is ON_CPU.real and access.routes_reads()


def cpu(target: Target) -> None:
    target.provide(partial=partial, on_cpu=_on_cpu, reads_routed=_reads_routed)
    methods = [
        f"default_generator.{n}" for n in ("manual_seed", "seed", "set_state", "initial_seed")
    ]
    edits = [substitute(method, by="_fxtl_partial(_fxtl_on_cpu, HERE)") for method in methods]
    target.edit_naming("default_generator", *edits)
    reading = "if _fxtl_reads_routed(default_generator): return _fxtl_get_state()"
    target.edit("get_rng_state", prologue(reading), get_state=partial(access.get_state, CPU))
    target.listen(_FOLLOWS_DETOURS)
    target.declare("torch.ops.aten", "has a kernel before each draw, once threads could mix them")


def _write_on_gpu(key: Key | None, method: str, value: Any = None) -> bool:
    """Seed a GPU, or set its state; None is the current one. Returns whether torch should too."""
    started = torch.cuda.is_initialized()
    if started and torch.cuda.is_current_stream_capturing():
        return True  # for torch to allow or refuse
    key = (torch.cuda.current_device() if started else 0) if key is None else key
    is_stocks_job = access.is_stocks_job(key)
    start = methodcaller(method, torch.Generator().seed() if value is None else value)
    if not started:
        # Torch queues the call, and leaves it to whichever thread starts CUDA.
        first = 0 if key == EVERY_GPU else key  # the first GPU may have a stream of its own
        queued: dict[object, Any] = {first: Stream(first, start)}
        if key == EVERY_GPU:
            queued[EVERY_GPU] = PerGpu(lambda _: start)
        (holder() if access.seeds_start_streams else MAIN).own |= queued
        queued_on_gpus.update(queued)
    elif not is_stocks_job and method == "set_state":
        access.set_state(key, value)
    elif not is_stocks_job:
        for index in gpus_started() if key == EVERY_GPU else [key]:
            access.seed(index, start)
    return is_stocks_job or not started


def _reads_routed_on_gpu() -> bool:
    return not torch.cuda.is_current_stream_capturing() and access.routes_reads()


def _seed_is_routed_on_gpu() -> bool:
    return access.is_routing and not torch.cuda.is_current_stream_capturing()


def on_gpus(target: Target) -> None:
    if not torch._C._has_cuda:
        return
    target.provide(write=_write_on_gpu)
    writes = {
        "manual_seed": "None, 'manual_seed', seed",
        "manual_seed_all": f"{EVERY_GPU!r}, 'manual_seed', seed",
        "seed": "None, 'manual_seed'",
        "seed_all": f"{EVERY_GPU!r}, 'manual_seed'",
        "set_rng_state": "device.index, 'set_state', new_state",
    }
    for function, write in writes.items():
        target.edit(function, surround("_lazy_call(cb)", by=f"if _fxtl_write({write}): BODY"))
    for function, is_routed, read in (
        ("get_rng_state", _reads_routed_on_gpu, access.get_state),
        ("initial_seed", _seed_is_routed_on_gpu, access.initial_seed),
    ):
        reading = f"BODY\nif _fxtl_routes_{function}(): return _fxtl_{function}(idx)"
        helpers = {f"routes_{function}": is_routed, function: read}
        target.edit(function, surround("default_generator = ...", by=reading), **helpers)
