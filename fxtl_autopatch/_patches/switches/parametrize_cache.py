"""The cache behind `with parametrize.cached()`.

Shared, it makes another thread's layers keep their weights from before an optimizer step.
"""

from ..._rewrite.edits import surround
from ..._rewrite.target import Target
from .user_blocks import isolate_with_generator

_OWN_CACHE = """
if not torch.compiler.is_dynamo_compiling() and not _fxtl__cache_enabled.get():
    _fxtl__cache.set({})
BODY
"""


def apply(target: Target) -> None:
    target.edit("cached", surround("_cache_enabled += 1", by=_OWN_CACHE))
    isolate_with_generator(target, ["_cache_enabled", "_cache"], "cached")
