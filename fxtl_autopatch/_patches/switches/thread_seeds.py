"""Gives each thread a CPU generator of its own. The main thread keeps torch's.

Threads that share one cannot be seeded, and a checkpoint that rewinds it replays the wrong dropout
masks. Every CPU draw ends in an operator that takes a generator, so a kernel in front of each of
those passes it the thread's.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ..._rewrite.edits import substitute
from ..._rewrite.target import Target
from ..._state import holds
from ..._state.threads import owner
from ..._torch import generators

_C = torch._C
_key_of = getattr(_C.DispatchKeySet, "raw_repr", repr)  # a DispatchKeySet has no hash
_STEP = 0x9E3779B1  # odd, so that its multiples differ in the 32 bits that the generator uses

_generators: "weakref.WeakKeyDictionary[threading.Thread, Any]" = weakref.WeakKeyDictionary()
_routes: dict[object, tuple[Any, bool]] = {}


class _Unseeded:
    count = 0  # threads that have started a stream since the main thread was seeded


def _own(*, seeding: bool = False) -> Any:
    """This thread's generator, or None if that is torch's."""
    thread = owner()
    if thread is None:
        return None
    if (generator := _generators.get(thread)) is not None:
        return generator
    if thread is threading.main_thread():
        if seeding:
            _Unseeded.count = 0
        return None
    with holds.lock:
        generator = _C.Generator() if seeding else _C.Generator().manual_seed(_next_seed())
        return _generators.setdefault(thread, generator)


def _next_seed() -> int:
    taken = {g.initial_seed() for thread, g in list(_generators.items()) if thread.is_alive()}
    while True:
        _Unseeded.count += 1
        seed = (_C.default_generator.initial_seed() * _STEP + _Unseeded.count) * _STEP % 2**32
        if seed not in taken:
            return int(seed)


def _kernel(operator: Any) -> Callable[..., Any]:
    position = [argument.name for argument in operator._schema.arguments].index("generator")
    redispatch = operator._handle.redispatch_boxed

    def draw(keys: Any, *args: Any, **kwargs: Any) -> Any:
        remaining, on_cpu = _routes.get(_key_of(keys)) or _route(keys)
        # Where the generator is positional it comes last, and is left out if it is None.
        given = len(args) > position or kwargs.get("generator") is not None
        if on_cpu and not given and (own := _own()) is not None:
            kwargs["generator"] = own
        with _C.DisableTorchFunction():  # that has had its turn
            return redispatch(remaining, *args, **kwargs)

    return draw


def _route(keys: Any) -> tuple[Any, bool]:
    """The dispatch keys that are still to come, and whether they lead to the CPU."""
    remaining = keys & _C._dispatch_keyset_full_after(_C.DispatchKey.BackendSelect)
    on_cpu = remaining.highestPriorityTypeId() == _C.DispatchKey.CPU
    return _routes.setdefault(_key_of(keys), (remaining, on_cpu))


def _drawing_operators() -> list[Any]:
    has_kernel = _C._dispatch_has_kernel_for_dispatch_key
    found = []
    for name in _C._dispatch_get_registrations_for_dispatch_key("CPU"):
        base, _, overload = name.partition(".")
        if not base.startswith("aten::") or has_kernel(name, "BackendSelect"):
            continue
        if any(a.name == "generator" for a in _C._get_schema(base, overload).arguments):
            found.append(getattr(getattr(torch.ops.aten, base[6:]), overload or "default"))
    return found


def operators(target: Target) -> None:
    library = target.get("library.Library")("aten", "IMPL")

    def unregister() -> None:
        generators.per_thread = False
        library._destroy()

    target.change(lambda: setattr(generators, "per_thread", True), unregister)
    for operator in _drawing_operators():
        library.impl(operator, _kernel(operator), "BackendSelect", with_keyset=True)
        target.declare(f"torch.ops.{operator}", "has a kernel at BackendSelect")


def seeds(target: Target) -> None:
    target.edit_naming(
        "default_generator",
        substitute("default_generator.manual_seed", by="_fxtl_own_or(HERE, seeding=True)"),
        substitute("default_generator.seed", by="_fxtl_own_or(HERE, seeding=True)"),
        substitute("default_generator.get_state", by="_fxtl_own_or(HERE)"),
        substitute("default_generator.set_state", by="_fxtl_own_or(HERE)"),
        substitute("default_generator.initial_seed", by="_fxtl_own_or(HERE)"),
        own_or=_own_or,
    )


def _own_or(method: Any, *, seeding: bool = False) -> Any:
    generator = _own(seeding=seeding)
    return method if generator is None else getattr(generator, method.__name__)
