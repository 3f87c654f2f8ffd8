"""For the patches that edit a function which saves the generators and puts them back."""

from .._rewrite.edits import wrap_body
from .._rewrite.recompile import Edit
from .._rewrite.target import Target
from . import access
from .lookup import Detour

# The detour is ended with no call, so that an interrupt cannot leave it open.
_ON_A_DETOUR = """
_fxtl_detour = _fxtl_Detour() if {} and _fxtl_routes_reads() else None
try:
    if _fxtl_detour is not None:
        _fxtl_detour.begin()
    BODY
finally:
    if _fxtl_detour is not None:
        _fxtl_left, _fxtl_detour.is_over, _fxtl_detour.streams = _fxtl_detour.streams, True, {{}}
        _fxtl_detour.pass_on(_fxtl_left)
"""


def on_a_detour(target: Target, *, when: str = "True", of: str = "") -> Edit:
    """For a function that saves the generators and puts them back, to rewind no other thread."""
    target.provide(Detour=Detour, routes_reads=access.routes_reads)
    return wrap_body(_ON_A_DETOUR.format(when), of=of)
