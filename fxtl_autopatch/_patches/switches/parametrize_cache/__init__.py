"""A trainer uses old weights beside another thread's `with parametrize.cached()`, for there is one
cache.

While one thread is inside that block, every thread's layers keep the weights that they had before
the latest optimizer step. Now each such block has a cache of its own, which other threads do not
use.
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
