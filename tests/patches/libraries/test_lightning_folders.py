"""The races of lightning_folders, its checks for harm and its known limits."""

import contextlib
import io
import os
import random
import re
import tempfile
from functools import partial
from random import random as imported_by_name

import numpy
import torch

from fxtl_autopatch._patches.libraries.fast_tokenizers.race import length, pausing_tokenizer
from fxtl_autopatch._races.harness import Gate, crossed, expect
from fxtl_autopatch._races.libraries import library
from patches.scenarios import Scenarios
from patches.shared.trainers import IMPORT_NAMES, fit, regressor

scenarios = Scenarios("lightning_folders")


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


for _name in IMPORT_NAMES:
    scenarios.race("another trial's weights", name=f"checkpoints_of_{_name}")(
        partial(_checkpoints_without_a_logger, _name)
    )


for _home in (*IMPORT_NAMES, "lightning.fabric", "lightning_fabric"):
    for _logger in ("CSVLogger", "TensorBoardLogger"):
        scenarios.race("one folder", name=f"{_logger}_of_{_home}")(
            partial(_versions, _home, _logger)
        )


@scenarios.as_on_stock()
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
