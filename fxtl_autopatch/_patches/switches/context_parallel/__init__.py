"""One thread's `context_parallel` spreads every thread's attention over the ranks, for it replaces
scaled_dot_product_attention for the whole process.

Another thread's attention would take its inputs for one shard of a longer sequence. A second block
would use the first one's mesh, and lose the replacement when that one ends. Now only the block's
thread and its helpers get the replacement, and a second thread's block raises an error. It cannot
be made to wait, for two ranks might let their threads in in different orders.
"""

from collections.abc import Iterator
from typing import Any

from fxtl_autopatch._errors import NotNeeded
from fxtl_autopatch._rewrite.edits import prologue
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state.blocks import Switch

PATCH = Patch("other threads' attention being spread over the ranks")

_is_on = Switch(False)
_IN_USE = (
    "fxtl_autopatch: another thread is inside context_parallel(), which PyTorch applies to the "
    "whole process."
)


def _block(stock: Any, *args: Any, **kwargs: Any) -> Iterator[None]:
    is_nested = _is_on.get()
    with _is_on.open(by_user=True, value=True):
        if len(_is_on.holders) > 1 and not is_nested:
            raise RuntimeError(_IN_USE)
        with stock(*args, **kwargs):
            yield


def _attending_to_dtensors() -> None:
    if _is_on.holders and not _is_on.get():
        raise RuntimeError(_IN_USE)


@PATCH.step("torch.distributed.tensor.experimental._context_parallel._attention", since=(2, 10))
def apply(target: Target) -> None:
    # A global of the module, so that Dynamo guards on this thread's value.
    target.provide(is_on=False, attending_to_dtensors=_attending_to_dtensors)
    target.isolate({"_fxtl_is_on": _is_on})
    plain = "if not _fxtl_module._fxtl_is_on: return target_fn(*args, **kwargs)"
    target.edit("_distribute_function", prologue(plain, of="inner_fn"))
    target.edit("_sdpa_handler", prologue("_fxtl_attending_to_dtensors()"))
    target.wrap_context("context_parallel", _block)


@PATCH.step("torch.distributed.tensor.experimental._attention", since=(2, 6), gone=(2, 10))
def before_it_moved(target: Target) -> None:
    if target.version >= (2, 10):
        raise NotNeeded("context_parallel is in another module")
    apply(target)
