"""For the patches that edit a function which saves the generators and puts them back."""

from .._rewrite.edits import wrap_body
from .._rewrite.recompile import Edit
from .._rewrite.target import Target
from . import access
from .lookup import SeedScope

# The scope is ended with no call, so that an interrupt cannot leave it open.
_IN_A_SEED_SCOPE = """
_fxtl_scope = _fxtl_SeedScope() if {} and _fxtl_routes_reads() else None
try:
    if _fxtl_scope is not None:
        _fxtl_scope.begin()
    BODY
finally:
    if _fxtl_scope is not None:
        _fxtl_left, _fxtl_scope.is_over, _fxtl_scope.streams = _fxtl_scope.streams, True, {{}}
        _fxtl_scope.pass_on(_fxtl_left)
"""


def in_a_seed_scope(target: Target, *, when: str = "True", of: str = "") -> Edit:
    """For a function that saves the generators and puts them back, to rewind no other thread."""
    target.provide(SeedScope=SeedScope, routes_reads=access.routes_reads)
    return wrap_body(_IN_A_SEED_SCOPE.format(when), of=of)
