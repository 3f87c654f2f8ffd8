"""Makes torch.manual_seed and its kin act on the calling thread's stream.

Both random_state and random_streams need this, and it does no harm to do it twice.
"""

from functools import partial
from operator import methodcaller
from typing import Any

from ..._rewrite.edits import prologue, substitute
from ..._rewrite.target import Target
from ..._streams import routing
from ..._streams.stream import DEFAULT


def _routed(method: Any) -> Any:
    if getattr(method, "__self__", None) is not DEFAULT:
        return method
    if method.__name__ == "initial_seed":
        return partial(routing.use, methodcaller("initial_seed"), draws=False)
    return partial(routing.write, method.__name__)


def route(target: Target) -> None:
    target.provide(routed=_routed, read_state=routing.read_state, default=DEFAULT)
    methods = ("manual_seed", "seed", "set_state", "initial_seed")
    edits = [substitute(f"default_generator.{name}", by="_fxtl_routed(HERE)") for name in methods]
    target.edit_naming("default_generator", *edits)
    reading = "if default_generator is _fxtl_default: return _fxtl_read_state()"
    target.edit("get_rng_state", prologue(reading))
    target.declare("torch.ops.aten", "has a kernel before each draw, once threads could mix them")
