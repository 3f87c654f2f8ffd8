"""A trainer under autocast gets no gradient beside a thread that evaluates. Before torch 2.11 all
threads share autocast's cache of cast weights.

A trainer finds the casts that an evaluating thread made under `no_grad`, and gets no gradient. Now
the cache goes off once two threads have been under autocast at the same time.
"""

import torch

from fxtl_autopatch._rewrite.edits import surround
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state.threads import get_ident, owner

PATCH = Patch("a trainer getting no gradient beside an evaluation", needs=())

_inside: dict[int, int] = {}  # the threads under autocast, and the id of whom each works for
_have_overlapped = False


def _entered() -> None:
    global _have_overlapped
    if not _have_overlapped:
        _inside[get_ident()] = id(owner())
        if len(set(_inside.values())) > 1:
            _have_overlapped = True
    if _have_overlapped:
        torch.set_autocast_cache_enabled(False)  # for this thread, until the block ends


def _left() -> None:
    _inside.pop(get_ident(), None)


@PATCH.step("torch.amp.autocast_mode")
def apply(target: Target) -> None:
    target.unless_fixed(target.version >= (2, 11))
    entering = surround("torch.set_autocast_cache_enabled()", by="BODY\n_fxtl_entered()")
    target.edit("autocast.__enter__", entering, entered=_entered)
    leaving = surround("torch.clear_autocast_cache()", by="BODY\n_fxtl_left()")
    target.edit("autocast.__exit__", leaving, left=_left)
