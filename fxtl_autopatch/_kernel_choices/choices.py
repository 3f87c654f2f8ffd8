"""Threads whose `sdpa_kernel` or `flags()` blocks overlap leave each other's choice in place for
good, for C++ has one of each switch for the whole process.

`sdpa_kernel`, `cudnn.flags` and their kin save a switch, set it and restore it. Each such block is
now a Choice, which has a claim on the switches that it sets. The newest claim holds, and the value
from outside all blocks comes back when the last one ends. While no two threads' blocks overlap,
torch's own restore runs. Nothing here takes a lock, for a finalizer could run while it is held.
"""

import functools
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .._state.blocks import Block, Switch
from .._state.threads import get_ident

Key = tuple[Any, ...]  # the name of a setter in torch._C, and the arguments before the value

# Each is called when a user's block takes a switch from another thread's, with that block.
on_conflict: list[Callable[["Choice"], None]] = []
_open: list["Choice"] = []
_claims: dict[Key, list["_Claim"]] = {}  # oldest first
_innermost = Switch(None)


@functools.cache
def _getter_name(setter: str) -> str:
    name = re.sub(r"^_set_sdp_use_(\w+)", r"_get_\1_sdp_enabled", setter)
    return name.replace("_set_", "_get_").replace("_setter", "_getter")


def _read(key: Key) -> Any:
    # From torch 2.16, a backend's own precision can be told from one that it merely inherits.
    is_raw = key[-1] == "all" and hasattr(torch.backends, "_get_fp32_precision_state")
    return getattr(torch._C, _getter_name(key[0]))(*key[1:], **{"raw": True} if is_raw else {})


class _Claim:
    """The value that one open block wants for one switch."""

    def __init__(self, choice: "Choice", key: Key, value: Any) -> None:
        self.choice, self.key, self.value = choice, key, value
        # Overlapping claims share this list. Its first item was read before any of them wrote.
        self.outside: list[Any] = []
        self.rivals = _claims.setdefault(key, [])

    def register(self) -> None:
        self.rivals.append(self)
        self.outside = self.rivals[0].outside
        if not self.outside:
            self.outside.append(_read(self.key))

    def _wanted(self) -> Any:
        values = [claim.value for claim in self.rivals[:] if not claim.choice.is_leaving]
        return values[-1] if values else self.outside[0]

    def hand_back(self) -> None:
        """Write again if another thread came or went while this one wrote."""
        if not self.outside or self.outside[0] is None:  # None: this build lacks the switch
            return
        written = self
        while (wanted := self._wanted()) is not written:
            getattr(torch._C, self.key[0])(*self.key[1:], written := wanted)


class Choice:
    """One block. `choosing()` surrounds a generator of torch's, and `body()` its `yield`."""

    def __init__(self, *, by_user: bool = False) -> None:
        self.by_user, self.thread, self.outer = by_user, get_ident(), _innermost.get()
        self.claims: dict[Key, _Claim] = {}
        self.is_entering, self.is_leaving = True, False
        self.found_open: list[Choice] = []  # other threads' blocks, when this one began
        self.was_disturbed = False  # whether another thread has set a switch since
        self._block: Block | None = None

    @property
    def has_overlapped(self) -> bool:
        return self.was_disturbed or bool(self.found_open)

    def begin(self) -> None:
        self._block = _innermost.open(by_user=self.by_user, value=self)
        _open.append(self)
        self.found_open = [o for o in _open[:] if o.claims and o.thread != self.thread]

    @contextmanager
    def body(self) -> Iterator[None]:
        self.is_entering = False
        try:
            yield
        finally:
            self.thread, self.is_leaving = get_ident(), True  # a generator may end in any thread
            if self._block is not None:
                self._block.resume()

    def end(self) -> None:
        self.is_leaving = True
        for claim in self.claims.values():
            if claim in claim.rivals:
                if self.has_overlapped:
                    claim.hand_back()
                claim.rivals.remove(claim)
        if self in _open:
            _open.remove(self)
        self.found_open = []  # or each block would keep the one before it alive
        if self._block is not None:
            self._block.close()

    def claim(self, key: Key, value: Any) -> None:
        if key not in self.claims:
            self.claims[key] = _Claim(self, key, value)
            self.claims[key].register()
        self.claims[key].value = value
        if self.by_user and on_conflict and self.has_overlapped:
            for rival in self.claims[key].rivals[:]:
                other = rival.choice
                if other.by_user and rival.value != value and other not in _own_choices():
                    on_conflict[0](other)


@contextmanager
def choosing(*, by_user: bool = False) -> Iterator[Choice]:
    choice = Choice(by_user=by_user)
    try:
        choice.begin()
        yield choice
    finally:
        try:
            choice.end()
        except KeyboardInterrupt:
            choice.end()
            raise


def _own_choices() -> Iterator[Choice]:
    """The open blocks that this thread sees, innermost first."""
    choice = _innermost.get()
    while choice is not None:
        if not choice.is_leaving:
            yield choice
        choice = choice.outer


def _own_claim(key: Key) -> _Claim | None:
    return next((c.claims[key] for c in _own_choices() if key in c.claims), None)


def _outside(key: Key) -> list[Any]:
    return next((claim.outside for claim in _claims.get(key, [])[:] if claim.outside), [])


def _own_value(key: Key) -> Any:
    if (claim := _own_claim(key)) is not None:
        return claim.value
    return outside[0] if (outside := _outside(key)) else _read(key)


def noted_write(name: str, *args: Any, **options: Any) -> Callable[[], Any]:
    """Take note of a call of a setter, and return that call for the caller to make.

    A warning from C++ is filed under the Python function that made the call, so that is torch's.
    """
    key, value = (name, *args[:-1]), args[-1]
    write = functools.partial(getattr(torch._C, name), *args, **options)
    if not _open:
        return write
    own, thread = _innermost.get(), get_ident()
    own = own if own is not None and own.thread == thread else None
    if own and own.is_leaving and own.has_overlapped:
        return lambda: None  # what torch saved may have been another thread's choice
    for other in _open[:]:
        if other.thread != thread:
            other.was_disturbed = True
    if own and own.is_entering:
        own.claim(key, value)
    elif own and own.is_leaving:
        pass
    elif (claim := _own_claim(key)) is not None:
        claim.value = value
    elif outside := _outside(key):  # an assignment, which is to outlast other threads' blocks
        outside[0] = value
    return write


def _set(name: str, *args: Any, **options: Any) -> Any:
    return noted_write(name, *args, **options)()


class _Bindings:
    """Takes the place of `torch._C` or `torch.backends.cuda` in the code that sets switches."""

    def __getattr__(self, name: str) -> Any:
        found: Any
        if kernel := re.fullmatch(r"enable_(\w+)_sdp", name):
            found = functools.partial(_set, f"_set_sdp_use_{kernel[1]}")
        elif kernel := re.fullmatch(r"(?:_get_)?(\w+)_sdp_enabled", name):
            # Dynamo writes what it reads here into a graph, as the value to restore.
            found = functools.partial(_own_value, (f"_set_sdp_use_{kernel[1]}",))
        elif "_set_" in name:
            found = functools.partial(_set, name)
        else:
            return getattr(torch._C, name)
        return vars(self).setdefault(name, found)

    def instead_of(self, setter: Any) -> Any:
        """For a setter of torch._C that torch has stored."""
        name = getattr(setter, "__name__", "")
        return getattr(self, name) if _open and getattr(torch._C, name, None) is setter else setter


BINDINGS = _Bindings()


@contextmanager
def own_kernels() -> Iterator[None]:
    """Choose what this thread would have alone, over the blocks that other threads have open."""
    own = list(_own_choices())
    keys = {
        key: None
        for other in _open[:]
        if other not in own
        for key in list(other.claims)
        if "sdp" in key[0] or key[0].endswith("_enabled")  # the rest change only the rounding
    }
    values = {key: _own_value(key) for key in keys}
    with choosing() as choice:
        for key, value in values.items():
            choice.was_disturbed = True
            _set(*key, value)
        with choice.body():
            yield


def any_block_is_open() -> bool:
    return bool(_open)


def others_have_chosen() -> bool:
    """Whether another thread has had a block open since this one's innermost block began.

    A block of the thread that this one works for does not count, while it stays open.
    """
    own = list(_own_choices())
    return bool(own) and (own[0].was_disturbed or not {*own[0].found_open} <= {*own})
