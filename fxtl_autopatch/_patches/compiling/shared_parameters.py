"""AOTAutograd traces a graph by swapping fake tensors into the layers that the graph calls.

Those are the user's own layers wherever Dynamo does not inline them, as on torch 2.4. Another
thread that runs the model meanwhile computes with the fakes. Now they go into shallow copies.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..._rewrite.target import Target


def _layers(module: Any) -> list[Any]:
    return [inner for inner in module.modules() if not isinstance(inner, torch.fx.GraphModule)]


def _is_plain(layer: Any) -> bool:
    """Whether nothing in the layer can lead back from a copy to the original."""
    custom = "forward" in vars(layer) or layer._forward_hooks or layer._forward_pre_hooks
    return type(layer).__module__.startswith("torch.nn.") and not custom


def _twin(module: Any, twins: dict[int, Any]) -> Any:
    if module is None or not _layers(module):
        return module
    if id(module) not in twins:
        if isinstance(module, torch.fx.GraphModule):
            module.code  # noqa: B018 (a lazy one must make its code before it shares its class)
        twins[id(module)] = twin = object.__new__(type(module))
        vars(twin).update(
            vars(module),
            _parameters=module._parameters.copy(),
            _buffers=module._buffers.copy(),
            _modules={name: _twin(child, twins) for name, child in module._modules.items()},
        )
    return twins[id(module)]


def _on_a_twin(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def create_functional_call(mod: Any, *args: Any, **kwargs: Any) -> Any:
        # Export asks for `store_orig_mod`, and goes on to tell modules by their identity.
        ours = isinstance(mod, torch.fx.GraphModule) and not kwargs.get("store_orig_mod")
        if ours and all(map(_is_plain, _layers(mod))):
            mod = _twin(mod, {})
        return stock(mod, *args, **kwargs)

    return create_functional_call


def apply(target: Target) -> None:
    target.replace("create_functional_call", _on_a_twin)
