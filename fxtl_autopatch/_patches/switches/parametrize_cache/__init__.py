"""A trainer uses old weights beside another thread's `with parametrize.cached()`, for there is one
cache.

Shared, it makes another thread's layers keep their weights from before an optimizer step. Now each
block has its own cache.
"""

from fxtl_autopatch._context_managers.blocks import isolate_with_generator
from fxtl_autopatch._rewrite.edits import surround
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target

PATCH = Patch("parametrize.cached() freezing other threads' weights")

_OWN_CACHE = """
if not torch.compiler.is_dynamo_compiling() and not _fxtl__cache_enabled.get():
    _fxtl__cache.set({})
BODY
"""


@PATCH.step("torch.nn.utils.parametrize")
def apply(target: Target) -> None:
    target.edit("cached", surround("_cache_enabled += 1", by=_OWN_CACHE))
    isolate_with_generator(target, ["_cache_enabled", "_cache"], "cached")
