"""A tiny model for Lightning, under both of its import names."""

import torch
from torch import nn

from fxtl_autopatch._races.libraries import library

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
