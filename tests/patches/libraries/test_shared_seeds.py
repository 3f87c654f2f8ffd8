"""The races of shared_seeds, its checks for harm and its known limits."""

import contextlib
import io
import random
import tempfile

import fxtl_autopatch
from fxtl_autopatch._races.harness import Worker, crossed, expect
from fxtl_autopatch._races.libraries import library
from patches.scenarios import Scenarios
from patches.shared.trainers import IMPORT_NAMES, fit, regressor

scenarios = Scenarios("shared_seeds")


@scenarios.when_patched()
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
