"""The race that `fxtl-autopatch check` runs for race_warnings."""

import warnings

from fxtl_autopatch import RaceWarning
from fxtl_autopatch._races.harness import crossed, expect, scenario
from fxtl_autopatch._races.kernels import only
from fxtl_autopatch._state import race_log


def conflicting_kernel_choices() -> None:
    crossed(only("MATH"), only("FLASH_ATTENTION"))


@scenario("race_warnings", "unreported")
def conflicting_kernel_choices_are_reported() -> None:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        race_log.mode = "warn"
        conflicting_kernel_choices()
    expect(RaceWarning in [w.category for w in caught], "conflicting blocks went unreported")
