"""An Optuna sweep of Lightning trainers, three at a time in threads, with every default left on.

    python lightning_sweep.py
    python lightning_sweep.py --precision 32-true bf16-true 64-true

Each trial is then run again by itself. Exit status 0 means that each gave the same weights, bit for
bit, and that its checkpoint holds them. Needs lightning and optuna.
"""

import argparse
import logging
import sys
import tempfile
import warnings

import lightning
import optuna
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

TRIALS = 3


class Regressor(lightning.LightningModule):
    def __init__(self, rate):
        super().__init__()
        self.rate = rate
        self.net = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.3), nn.Linear(32, 1))

    def training_step(self, batch, index):
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def validation_step(self, batch, index):
        self.log("loss", self.training_step(batch, index))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.rate)


def train(folder, seed, rate, precision="32-true"):
    """Returns the validation loss, the weights, and the weights in the best checkpoint."""
    lightning.seed_everything(seed, verbose=False)
    points = torch.randn(96, 8)
    data = TensorDataset(points, points.sum(1, keepdim=True).sin())
    model = Regressor(rate)
    trainer = lightning.Trainer(max_epochs=3, precision=precision, default_root_dir=folder)
    trainer.fit(
        model, DataLoader(data, batch_size=8, shuffle=True), DataLoader(data, batch_size=48)
    )
    saved = torch.load(trainer.checkpoint_callback.best_model_path)["state_dict"]
    weights = [
        [value.tolist() for value in state.values()] for state in (model.state_dict(), saved)
    ]
    return trainer.callback_metrics["loss"].item(), *weights


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--precision", nargs="+", default=["32-true"], help="one for each trial")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", module="lightning")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    torch.set_num_threads(1)  # the threads are the trials
    together = {}

    def objective(trial):
        rate = trial.suggest_float("rate", 1e-3, 1e-1, log=True)
        settings = trial.number, rate, args.precision[trial.number % len(args.precision)]
        together[settings] = train(folder, *settings)
        return together[settings][0]

    with tempfile.TemporaryDirectory() as folder:
        optuna.create_study().optimize(objective, n_trials=TRIALS, n_jobs=TRIALS)
        alone = {settings: train(folder, *settings) for settings in sorted(together)}
    for settings, result in alone.items():
        verdict = "as alone" if together[settings] == result else "DIFFERS from its run alone"
        print(f"trial {settings[0]}, {settings[2]}: loss {together[settings][0]:.4f}, {verdict}")
    return int(together != alone)


if __name__ == "__main__":
    sys.exit(main())
