"""The race that `fxtl-autopatch check` runs for shared_seeds."""

import random
import warnings

from fxtl_autopatch import RaceWarning
from fxtl_autopatch._races.harness import Gate, Work, crossed, expect, scenario
from fxtl_autopatch._races.libraries import library
from fxtl_autopatch._state import race_log


@scenario("shared_seeds", "unreported")
def overlapping_seeds_are_reported() -> None:
    set_seed = library("transformers").set_seed

    def trial(gate: Gate) -> Work:
        return lambda: (set_seed(1), gate.stop(), random.random())  # type: ignore[func-returns-value]

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        race_log.mode = "warn"
        crossed(trial, trial)
    expect([w.category for w in caught].count(RaceWarning) == 1, "the shared seeds went unreported")
