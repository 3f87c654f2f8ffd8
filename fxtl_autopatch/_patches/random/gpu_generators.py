"""Makes the functions of torch.cuda.random act on the calling thread's side of each GPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import methodcaller
from typing import Any

import torch

from ..._rewrite.edits import substitute, surround, within
from ..._rewrite.target import Target
from ..._state.jobs import MAIN
from ..._state.slots import Slot
from ..._state.threads import current_job
from ..._streams import gpus, routing
from ..._torch.callers import calling_module

# fork_rng and a compile save and restore GPUs that the thread may never draw on.
_PASSING_THROUGH = ("torch.random", "torch._dynamo.")
_on_every_gpu: Slot = Slot(None)  # whose streams a function for all GPUs is acting on


class _Generator:
    """Takes the place of a GPU's default generator."""

    def __init__(self, index: int) -> None:
        self._index, every = index, _on_every_gpu.get()
        self._streams = every or routing.stream().gpus
        self._in_passing = bool(every) or _caller().startswith(_PASSING_THROUGH)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return lambda *args: self._streams.use(
            self._index, methodcaller(name, *args), draws=False, in_passing=self._in_passing
        )


def _caller() -> str:
    return calling_module("torch.cuda")


def _generator(stock: Any) -> Any:
    # While CUDA starts up, some thread runs the calls that all of them have queued.
    routed = gpus.are_kept_apart and torch.cuda.is_initialized()
    return _Generator(stock.device.index) if routed else stock


@contextmanager
def _visiting_all(seed: int | None = None) -> Iterator[None]:
    job, outer = current_job(), _on_every_gpu.get()
    seeds_the_job = seed is not None and _caller() == "torch.random"
    streams = gpus.of(job) if seeds_the_job else routing.policy.gpus_in_use(job)
    if seeds_the_job and job is not MAIN:
        routing.start_routing_gpus()
    if seed is not None:
        streams.reseed(seed)
    try:
        _on_every_gpu.set(streams)
        yield
    finally:
        _on_every_gpu.set(outer)


def route(target: Target) -> None:
    if not torch._C._has_cuda:
        return
    target.provide(generator=_generator, visiting_all=_visiting_all)
    own = substitute("torch.cuda.default_generators[...]", by="_fxtl_generator(HERE)")
    target.edit_naming("default_generators", own)
    seeding = surround("_lazy_call(cb)", by="with _fxtl_visiting_all(seed): BODY")
    target.edit("manual_seed_all", seeding)
    for function in ("get_rng_state_all", "set_rng_state_all", "seed_all"):
        target.edit(function, within("_fxtl_visiting_all()"))
