"""`torch.manual_seed` and its kin act on a generator that all threads share. These steps make them
act on the calling thread's streams. Both random_state and random_streams take them.
"""

from functools import partial
from typing import Any

import torch

from fxtl_autopatch._rewrite.edits import prologue, substitute, wrap_body
from fxtl_autopatch._rewrite.recompile import Edit
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._streams import access, kernels
from fxtl_autopatch._streams.devices import CPU, ON_CPU
from fxtl_autopatch._streams.lookup import Detour
from fxtl_autopatch._streams.turns import FollowsDetours

_FOLLOWS_DETOURS = FollowsDetours()
# The detour is ended with no call, so that an interrupt cannot leave it open.
_ON_A_DETOUR = """
_fxtl_detour = _fxtl_Detour() if {} and _fxtl_routes_reads() else None
try:
    if _fxtl_detour is not None:
        _fxtl_detour.begin()
    BODY
finally:
    if _fxtl_detour is not None:
        _fxtl_left, _fxtl_detour.is_over, _fxtl_detour.streams = _fxtl_detour.streams, True, {{}}
        _fxtl_detour.pass_on(_fxtl_left)
"""


def on_a_detour(target: Target, *, when: str = "True", of: str = "") -> Edit:
    """For a function that saves the generators and puts them back, to rewind no other thread."""
    target.provide(Detour=Detour, routes_reads=access.routes_reads)
    return wrap_body(_ON_A_DETOUR.format(when), of=of)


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
    target.declare("torch.ScriptFunction.__call__", "is wrapped from then on, as is ScriptMethod's")
