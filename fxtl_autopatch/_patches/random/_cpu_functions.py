"""`torch.manual_seed` and its kin act on a generator that all threads share. These steps make them
act on the calling thread's streams. Both random_state and random_streams take them.
"""

from functools import partial
from typing import Any

import torch

from fxtl_autopatch._random import access, aot_models, kernels
from fxtl_autopatch._random.devices import CPU, ON_CPU
from fxtl_autopatch._random.turns import FollowsSeedScopes
from fxtl_autopatch._rewrite.edits import prologue, substitute
from fxtl_autopatch._rewrite.target import Target

_FOLLOWS_SEED_SCOPES = FollowsSeedScopes()


def _on_cpu(stock: Any, /, *args: Any) -> Any:
    """Call a method of the CPU's generator, unless the program has put another in its place."""
    name = stock.__name__ if getattr(stock, "__self__", None) is ON_CPU.real else ""
    if not name or (name == "initial_seed" and not kernels.is_routing):
        return stock(*args)
    if name == "initial_seed":
        return access.initial_seed(CPU)
    if name == "seed":
        access.write(CPU, "manual_seed", seed := torch.Generator().seed())
        return seed
    stream = access.write(CPU, name, *args)
    return stream.generator if stream.stays_out else ON_CPU.real


def _reads_routed(generator: Any) -> bool:
    return generator is ON_CPU.real and access.routes_reads()


def seeds_and_states(target: Target) -> None:
    target.provide(partial=partial, on_cpu=_on_cpu, reads_routed=_reads_routed)
    methods = [
        f"default_generator.{n}" for n in ("manual_seed", "seed", "set_state", "initial_seed")
    ]
    edits = [substitute(method, by="_fxtl_partial(_fxtl_on_cpu, HERE)") for method in methods]
    target.edit_naming("default_generator", *edits)
    reading = f"if _fxtl_reads_routed(default_generator): return _fxtl_get_state({CPU!r})"
    target.edit("get_rng_state", prologue(reading), get_state=access.get_state)
    target.listen(_FOLLOWS_SEED_SCOPES)
    target.declare("torch.ops.aten", "has a kernel before each draw, once threads could mix them")
    target.declare("torch.ScriptFunction.__call__", "is wrapped from then on, as is ScriptMethod's")
    target.change(aot_models.take_turns, lambda: None)
    target.declare("torch._C._aoti", "has wrappers, at which a model's callers then take turns")
