"""A request to a shared fast tokenizer gets another request's truncation or padding.

transformers sets those on the Rust tokenizer and then calls it, so a second request can change them
in between, or fail with "Already borrowed". Now requests with equal settings run side by side, and
one with other settings waits until they are done.

A tokenizer for translation, such as NLLB's, also switches itself to the source or the target
language in every call. Calls to one of those go one at a time.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fxtl_autopatch._errors import NotNeeded
from fxtl_autopatch._rewrite.edits import require, taking, within, wrap_body
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state.locks import lock_of
from fxtl_autopatch._state.mutex import Mutex
from fxtl_autopatch._state.slots import Slot
from fxtl_autopatch._state.threads import at_fork

PATCH = Patch("one request's truncation or padding reaching another", needs=())

# So many requests may join those that are running while one with other settings waits.
_MAY_PASS = 32
_SETTINGS = "padding_strategy, truncation_strategy, max_length, stride, pad_to_multiple_of"
_SETTINGS += ", padding_side, self.padding_side, self.truncation_side"
_IN_TURN = f"""
with _fxtl_turn(self, ({_SETTINGS})) as _fxtl_is_first:
    if _fxtl_is_first:
        BODY
"""
_ONE_AT_A_TIME = f"""
if _fxtl_has_two_languages(self):
    with {taking("_fxtl_lock_of(self)")}:
        BODY
else:
    BODY
"""


class _Call:
    """One request, from before it sets its settings until it has its tokens."""

    def __init__(self, splits: bool | None) -> None:
        self.splits = splits  # whether special tokens are split, which is a third setting
        self.tokenizer, self.settings, self.is_running = 0, (), False
        self.passed = 0  # how often a later request has gone ahead of it


_changed = threading.Condition(_mutex := Mutex())
_calls: list[_Call] = []  # those that are running or waiting, oldest first
_own = Slot(None)


def _leave(call: _Call) -> None:
    with _mutex:
        _calls[:] = [other for other in _calls if other is not call]
        call.is_running = False
        _changed.notify_all()


@contextmanager
def _calling(splits: bool | None = None) -> Iterator[None]:
    """A call within a call takes the outer one's place, so that it cannot wait for itself."""
    call = _own.get() or _Call(None)
    try:
        call.splits = splits
        with _own.set_to(call):
            yield
    finally:
        _leave(call)


def _may_run(call: _Call) -> bool:
    same = [other for other in _calls if other.tokenizer == call.tokenizer]
    running = [other for other in same if other.is_running]
    earlier = [other for other in same[: same.index(call)] if not other.is_running]
    if not running:
        return not earlier
    ahead = [other for other in earlier if other.settings != call.settings]
    if running[0].settings != call.settings or any(other.passed >= _MAY_PASS for other in ahead):
        return False
    for other in ahead:
        other.passed += 1
    return True


@contextmanager
def _turn(tokenizer: Any, settings: Any) -> Iterator[bool]:
    """Surrounds the setting of the settings, and says whether they are still to be set."""
    if (call := _own.get()) is None:  # the program is setting them itself
        yield True
        return
    rust = tokenizer._tokenizer
    with _mutex:
        _leave(call)
        call.tokenizer, call.settings = id(rust), (*settings, call.splits)
        _calls.append(call)
        _changed.wait_for(lambda: _may_run(call))
        is_first = not any(other.is_running and other.tokenizer == id(rust) for other in _calls)
        if is_first and call.splits is not None:
            rust.encode_special_tokens = call.splits
        yield is_first
        call.is_running = True
        _changed.notify_all()


@PATCH.step("transformers.tokenization_utils_tokenizers", "transformers.tokenization_utils_fast")
def tokenizers(target: Target) -> None:
    name = "set_truncation_and_padding"
    if target.module.__name__.endswith("fast") and not target.source.mentions(name):
        raise NotNeeded("fast tokenizers are in another module")
    kind = "TokenizersBackend" if target.has("TokenizersBackend") else "PreTrainedTokenizerFast"
    target.edit(f"{kind}.{name}", require("self._tokenizer"), wrap_body(_IN_TURN), turn=_turn)
    splits = "self.split_special_tokens if split_special_tokens is None else split_special_tokens"
    target.edit_naming(name, within(f"_fxtl_calling({splits})"), calling=_calling)


_WITH_LAYOUT = ("layoutlmv2", "layoutlmv3", "layoutxlm", "markuplm", "udop")


@PATCH.step(*(f"transformers.models.{model}.tokenization_{model}" for model in _WITH_LAYOUT))
def own_methods(target: Target) -> None:
    """These tokenizers call the Rust one from methods of their own."""
    if not target.source.mentions("set_truncation_and_padding"):
        raise NotNeeded("this tokenizer is not a fast one")
    target.edit_naming("set_truncation_and_padding", within("_fxtl_calling()"), calling=_calling)


@PATCH.step("transformers.tokenization_utils_base")
def languages(target: Target) -> None:
    def has_two_languages(tokenizer: object) -> bool:
        switch = getattr(type(tokenizer), "_switch_to_target_mode", None)
        # Before transformers 5, every tokenizer inherits one that does nothing.
        return switch is not None and switch.__module__ != target.module.__name__

    target.provide(has_two_languages=has_two_languages, lock_of=lock_of)
    for method in ("__call__", "encode"):
        target.edit(f"PreTrainedTokenizerBase.{method}", wrap_body(_ONE_AT_A_TIME))


def _forget_other_threads() -> None:
    global _changed, _mutex
    _changed = threading.Condition(_mutex := Mutex())
    _calls[:] = [call for call in _calls if call is _own.get()]


at_fork(after_in_child=_forget_other_threads)
