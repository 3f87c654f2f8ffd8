"""A worker's compiled code makes its tensors on another worker's GPU. A bare `cuda` means the
thread's current GPU, but a graph keeps the one it was compiled on.

No guard says so, and the other threads get their tensors on that GPU. Now a graph that names a bare
`cuda` is guarded on the current GPU, and the caches of fake tensors and graphs tell the GPUs apart.
"""

import sys
from functools import cache
from typing import Any

import torch

from fxtl_autopatch._rewrite.edits import prologue, substitute
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target

PATCH = Patch('device="cuda" meaning the GPU of the first to compile', needs=())


def _is_bare(value: object) -> bool:
    if type(value) in (str, torch.device):
        return str(value) == "cuda" or str(value).startswith("torch.cuda.")
    return type(value) is type(torch.FloatTensor) and value.is_cuda  # type: ignore[attr-defined]


@cache
def _autocast_functions() -> list[object]:
    """To these, "cuda" is a kind of device and no one GPU."""
    homes = vars(torch._C), vars(torch.amp.autocast_mode)
    return [value for home in homes for name, value in home.items() if "autocast" in name]


def _uses_current_gpu(node: Any) -> bool:
    values = [node.target] * (node.op == "call_function") + [*node.args, *node.kwargs.values()]
    if node.op == "call_method" and node.target == "cuda":
        device = [*node.args[1:], node.kwargs.get("device")][0]
        return device is None or _is_bare(device)
    return any(map(_is_bare, values)) and not any(node.target is f for f in _autocast_functions())


def _current_gpu_of(module: Any) -> int | None:
    """The current GPU, if there are several and this graph depends on which it is."""
    if module is None or not torch.cuda.is_initialized() or torch.cuda.device_count() < 2:
        return None
    graphs = [inner.graph for inner in module.modules() if isinstance(inner, torch.fx.GraphModule)]
    uses = any(_uses_current_gpu(node) for graph in graphs for node in graph.nodes)
    return torch.cuda.current_device() if uses else None


def _guard(output: Any, module: Any) -> None:
    """The guard that torch makes for a call of current_device(), so it can be saved like that."""
    if not output.export and _current_gpu_of(module) is not None:
        sources, guards = (sys.modules[f"torch._dynamo.{name}"] for name in ("source", "guards"))
        function = sources.AttrSource(output.root_tx.import_source("torch.cuda"), "current_device")
        call = sources.CallFunctionNoArgsSource(function)
        guards.install_guard(call.make_guard(guards.GuardBuilder.EQUALS_MATCH))


_NEEDS = (2, 6), "guards on a call's result"


@PATCH.step("torch._dynamo.output_graph")
def guards(target: Target) -> None:
    target.only_from(*_NEEDS)
    guarding = prologue("_fxtl_guard_current_gpu(self, gm)")
    target.edit("OutputGraph.call_user_compiler", guarding, guard_current_gpu=_guard)


@PATCH.step("torch._inductor.codecache")
def graph_cache(target: Target) -> None:
    """The first GPU keeps stock's keys."""
    target.only_from(*_NEEDS)
    in_key = prologue("if _fxtl_gpu := _fxtl_current_gpu_of(gm): self.current_gpu = _fxtl_gpu")
    target.edit("FxGraphHashDetails.__init__", in_key, current_gpu_of=_current_gpu_of)


def _with_gpu(default_device: str, device: object) -> object:
    if _is_bare(device) and torch.cuda.is_initialized():
        return default_device, torch.cuda.current_device()
    return default_device


@PATCH.step("torch._subclasses.fake_tensor")
def fake_tensor_cache(target: Target) -> None:
    target.only_from(*_NEEDS)
    target.unless_fixed("_pin_device_index")
    in_key = "_fxtl_with_gpu(HERE, kwargs['device']) if 'device' in kwargs else HERE"
    edit = substitute("torch._C._get_default_device()", by=in_key)
    target.edit("FakeTensorMode._cache_key", edit, with_gpu=_with_gpu)
