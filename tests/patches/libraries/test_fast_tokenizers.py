"""The races of fast_tokenizers, its checks for harm and its known limits."""

import random
from functools import partial

from fxtl_autopatch._patches.libraries.fast_tokenizers.race import length, pausing_tokenizer
from fxtl_autopatch._races.harness import Gate, Worker, during, expect
from fxtl_autopatch._races.libraries import library
from patches.scenarios import Scenarios

scenarios = Scenarios("fast_tokenizers")


@scenarios.harmless()
def requests_with_equal_settings_do_not_wait():
    tokenizer = pausing_tokenizer(gate := Gate())
    request = partial(length, tokenizer, truncation=True, max_length=8, padding=True)
    expect(during(gate, request, request) == (8, 8), "a wrong length")


@scenarios.when_patched()
def tokenizer_under_free_running_requests():
    tokenizer = pausing_tokenizer(Gate(armed=False))
    kinds = [({}, 40), ({"truncation": True, "max_length": 8}, 8)]
    kinds += [
        ({"padding": "max_length", "max_length": 50}, 50),
        ({"split_special_tokens": True}, 40),
    ]

    def serve(seed):
        requests = random.Random(seed).choices(kinds, k=200)
        return all(length(tokenizer, **settings) == wanted for settings, wanted in requests)

    expect(all(w.result() for w in [Worker(partial(serve, n)) for n in range(6)]), "a wrong length")


@scenarios.race("the target language's tag")
def request_beside_a_target_text():
    kind, gate = library("transformers").NllbTokenizerFast, Gate()

    class Pausing(kind):
        def _switch_to_target_mode(self):
            super()._switch_to_target_mode()
            gate.stop()

    rust, vocabulary = library("tokenizers"), ["<s>", "<pad>", "</s>", "<unk>", "a"]
    letters = rust.Tokenizer(rust.models.BPE({t: n for n, t in enumerate(vocabulary)}, []))
    tokenizer = Pausing(tokenizer_object=letters, src_lang="eng_Latn", tgt_lang="fra_Latn")
    english, french = tokenizer.convert_tokens_to_ids(["eng_Latn", "fra_Latn"])
    labels, inputs = during(
        gate,
        lambda: tokenizer(text_target="a")["input_ids"],
        lambda: [tokenizer.encode("a"), tokenizer("a")["input_ids"]],
        may_wait=True,
    )
    expect([ids[0] for ids in inputs] == [english] * 2, "a request got the target language's tag")
    expect(labels[0] == french != english, "the labels got the source language's tag")
