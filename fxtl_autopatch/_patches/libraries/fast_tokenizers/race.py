"""The race that `fxtl-autopatch check` runs for fast_tokenizers."""

from functools import partial
from typing import Any

from fxtl_autopatch._races.harness import Gate, Worker, expect, scenario, start
from fxtl_autopatch._races.libraries import library

_PATIENCE = 2  # seconds; patched, the second request is meant to wait


def pausing_tokenizer(gate: Gate) -> Any:
    """Stops between setting a request's settings and using them, where Python may switch too."""
    kind, rust = library("transformers").PreTrainedTokenizerFast, library("tokenizers")

    def set_and_stop(self: Any, *args: Any, **kwargs: Any) -> None:
        kind.set_truncation_and_padding(self, *args, **kwargs)
        gate.stop()

    words = rust.Tokenizer(rust.models.WordLevel({"?": 0, "word": 1}, unk_token="?"))
    words.pre_tokenizer = rust.pre_tokenizers.Whitespace()
    pausing = type("Pausing", (kind,), {"set_truncation_and_padding": set_and_stop})
    return pausing(tokenizer_object=words, pad_token="?")


def length(tokenizer: Any, **settings: object) -> int:
    return len(tokenizer("word " * 40, **settings)["input_ids"])


@scenario("fast_tokenizers", "another's truncation")
def requests_with_different_truncation() -> None:
    tokenizer = pausing_tokenizer(gate := Gate())
    first = start(partial(length, tokenizer, truncation=True, max_length=8), gate)
    second = Worker(partial(length, tokenizer))
    second.still.wait(_PATIENCE)
    gate.opened.set()
    expect((first.result(), second.result()) == (8, 40), "a request got another's truncation")
