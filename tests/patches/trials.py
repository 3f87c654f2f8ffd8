"""Further races between Lightning trials, and between requests to one tokenizer."""

import contextlib
import io
import logging
import os
import random
import re
import tempfile
from functools import partial
from random import random as imported_by_name

import numpy
import torch
from torch import nn

import fxtl_autopatch
from fxtl_autopatch._patches.libraries.fast_tokenizers.race import length, pausing_tokenizer
from fxtl_autopatch._races.harness import Gate, Worker, crossed, during, expect, scenario, start
from fxtl_autopatch._races.libraries import library

from .dtypes import evaluate

IMPORT_NAMES = ("lightning.pytorch", "pytorch_lightning")


def regressor(name, number=0, **hooks):
    def training_step(self, batch, index):
        self.log("loss", loss := self.layer(batch).sum())
        hooks.get("step", int)()
        return loss

    members = {
        "training_step": training_step,
        "validation_step": lambda self, batch, index: hooks.get("validation", int)(),
        "on_save_checkpoint": lambda self, checkpoint: hooks.get("saving", int)(),
        "configure_optimizers": lambda self: torch.optim.SGD(self.parameters(), 0.1),
    }
    model = type("Regressor", (library(name).LightningModule,), members)()
    model.layer = nn.Linear(2, 1)
    model.register_buffer("number", torch.tensor(number))
    return model


def fit(name, model, root, **options):
    options = {"max_epochs": 1, "enable_model_summary": False, "accelerator": "cpu"} | options
    trainer = library(name).Trainer(default_root_dir=root, **options)
    batches = torch.utils.data.DataLoader(torch.ones(2, 2))
    trainer.fit(model, batches, batches)
    return trainer


def _checkpoints_without_a_logger(name):
    def trial(number, gate):
        model = regressor(name, number, saving=gate.stop)
        trainer = fit(name, model, root, logger=False, enable_progress_bar=False)
        return trainer.checkpoint_callback.best_model_path

    with tempfile.TemporaryDirectory() as root:
        paths = crossed(*(lambda gate, n=n: partial(trial, n, gate) for n in (1, 2)))
        saved = [torch.load(path)["state_dict"]["number"].item() for path in paths]
    expect(saved == [1, 2], "a checkpoint holds another trial's weights")


def _versions(home, logger):
    kind = getattr(library(f"{home}.loggers"), logger)

    def picking(gate):
        return lambda: (kind(root).version, kind(root).version, gate.stop())[:2]

    with tempfile.TemporaryDirectory() as root:
        expect(crossed(picking, picking) == ((0, 0), (1, 1)), "two trials log to one folder")
        expect(kind(root).version == 0, "a name stayed taken after its trial")


def _fits_with_bars(name):
    def trial(gate):
        return partial(fit, name, regressor(name, step=gate.stop), root)

    with tempfile.TemporaryDirectory() as root, contextlib.redirect_stdout(io.StringIO()) as shown:
        crossed(trial, trial)
    expect(shown.getvalue().count("Epoch 0") == 2, "a trial showed no progress")


for _name in IMPORT_NAMES:
    scenario("lightning_folders", "another trial's weights", name=f"checkpoints_of_{_name}")(
        partial(_checkpoints_without_a_logger, _name)
    )
    scenario("lightning_progress", "empty list", name=f"fits_with_bars_of_{_name}")(
        partial(_fits_with_bars, _name)
    )
for _home in (*IMPORT_NAMES, "lightning.fabric", "lightning_fabric"):
    for _logger in ("CSVLogger", "TensorBoardLogger"):
        scenario("lightning_folders", "one folder", name=f"{_logger}_of_{_home}")(
            partial(_versions, _home, _logger)
        )


@scenario("lightning_seeds", "another trial's")
def helper_and_loader_follow_their_own_trial():
    seeds, data = (library(f"lightning_fabric.utilities.{name}") for name in ("seed", "data"))

    def reset():
        seeds.reset_seed()
        data._auto_add_worker_init_fn(loader := torch.utils.data.DataLoader([]), 0)
        return torch.initial_seed(), loader.worker_init_fn is not None

    def trial(seed):
        seeds.seed_everything(seed, workers=seed == 1, verbose=False)
        gate.stop()
        return Worker(reset).result()

    gate = Gate()
    found = during(gate, partial(trial, 1), partial(trial, 2))
    expect(found == ((1, True), (2, False)), "a helper took another trial's settings")


@scenario("(alone)")
def lone_trainer_and_tokenizer():
    def noisy():
        random.random(), imported_by_name(), numpy.random.rand(), torch.rand(1)

    name = IMPORT_NAMES[0]
    library(name).seed_everything(3)
    with tempfile.TemporaryDirectory() as root, contextlib.redirect_stdout(io.StringIO()) as shown:
        models = [regressor(name, validation=noisy) for _ in range(2)]
        loggers = library(f"{name}.loggers")
        fit(name, models[0], root)
        fit(
            name, models[1], root, logger=[loggers.CSVLogger(root), loggers.TensorBoardLogger(root)]
        )
        files = [os.path.join(folder, f) for folder, _, names in os.walk(root) for f in names]
        files = sorted(re.sub(r"tfevents.*", "", file.removeprefix(root)) for file in files)
    tokenizer = pausing_tokenizer(Gate(armed=False))
    lengths = [length(tokenizer, truncation=True, max_length=8), length(tokenizer)]
    return (
        [model.layer.weight.tolist() for model in models],
        (files, re.sub(r"it/s|[^A-Za-z]", "", shown.getvalue())),  # the rest depends on timing
        (random.random(), numpy.random.rand(), torch.rand(1).item()),
        (lengths, tokenizer.backend_tokenizer.truncation),
    )


def _step_in(precision):
    def step():
        found = torch.get_default_dtype()
        torch.set_default_dtype(torch.float32)  # a scope of the program's own
        torch.set_default_dtype(found)
        seen.append(evaluate())

    logging.disable(logging.CRITICAL)
    seen, name = [], IMPORT_NAMES[0]
    with tempfile.TemporaryDirectory() as root:
        options = {"precision": precision, "enable_progress_bar": False, "max_steps": 1}
        fit(name, regressor(name, step=step), root, **options)
    return seen, torch.ones(1).dtype


for _precision in ("64-true", "bf16-true"):
    scenario("(alone)", name=f"step_in_{_precision}")(partial(_step_in, _precision))


@scenario("model_loading", "the step's dtype")
def newcomer_during_a_step_in_the_real_dtype():
    """The dtype is real beside a thread that has never used torch, but not for that thread."""
    from torch import get_default_dtype

    def step():
        real = get_default_dtype()
        gate.opened.set()
        return real, newcomer.result()

    gate = Gate()
    newcomer = start(lambda: (gate.stop(), nn.Linear(2, 2), torch.ones(1))[1:], gate)
    with library("lightning.pytorch.plugins").DoublePrecision().forward_context():
        real, (layer, ones) = step()
    expect(real == torch.float64, "the dtype was imitated beside an idle thread")
    expect(layer.weight.dtype == ones.dtype == torch.float32, "a newcomer got the step's dtype")


@scenario("(fault)")
def sweep_that_never_draws_from_the_shared_generators_gets_no_warning():
    def trial(gate):
        def run():
            library("lightning").seed_everything(1)
            fit(IMPORT_NAMES[0], regressor(IMPORT_NAMES[0], step=gate.stop), root)

        return run

    with tempfile.TemporaryDirectory() as root, contextlib.redirect_stdout(io.StringIO()):
        crossed(trial, trial)
    random.random()  # the sweep is over
    Worker(lambda: (library("lightning").seed_everything(2), random.random())).result()
    expect(not fxtl_autopatch.report()["races"], "a false alarm")


@scenario("(unharmed)")
def requests_with_equal_settings_do_not_wait():
    tokenizer = pausing_tokenizer(gate := Gate())
    request = partial(length, tokenizer, truncation=True, max_length=8, padding=True)
    expect(during(gate, request, request) == (8, 8), "a wrong length")


@scenario("(fault)")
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


@scenario("fast_tokenizers", "the target language's tag")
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
