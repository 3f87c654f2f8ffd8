"""The races of lightning_progress, its checks for harm and its known limits."""

import contextlib
import io
import tempfile
from functools import partial

from fxtl_autopatch._races.harness import crossed, expect
from patches.scenarios import Scenarios
from patches.shared.trainers import IMPORT_NAMES, fit, regressor

scenarios = Scenarios("lightning_progress")


def _fits_with_bars(name):
    def trial(gate):
        return partial(fit, name, regressor(name, step=gate.stop), root)

    with tempfile.TemporaryDirectory() as root, contextlib.redirect_stdout(io.StringIO()) as shown:
        crossed(trial, trial)
    expect(shown.getvalue().count("Epoch 0") == 2, "a trial showed no progress")


for _name in IMPORT_NAMES:
    scenarios.race("empty list", name=f"fits_with_bars_of_{_name}")(partial(_fits_with_bars, _name))
