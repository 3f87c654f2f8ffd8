"""The races of race_warnings, its checks for harm and its known limits."""

import re

import pytest
from helpers import last_json, python

from patches.scenarios import Scenarios

scenarios = Scenarios("race_warnings")


OVERLAP = """
import json, fxtl_autopatch, torch
from fxtl_autopatch._patches.diagnostics.race_warnings.race import conflicting_kernel_choices
conflicting_kernel_choices()
print(json.dumps(fxtl_autopatch.report()))
"""


@pytest.mark.parametrize(("setting", "warnings"), [("", 1), ("off", 0)])
def test_one_warning_for_a_kind_even_with_warnings_as_errors(setting, warnings):
    done = python(OVERLAP, "-W", "error::RuntimeWarning", FXTL_RACES=setting)
    said = [line for line in done.stderr.splitlines() if "RaceWarning:" in line]
    assert len(said) == warnings
    for line in said:
        assert re.search(r"work.py:\d+ \(threads: Thread-\d+, Thread-\d+.*sdpa_kernel", line)
    (race,) = last_json(done)["races"]
    assert race["kind"] == "conflicting kernel choices"


def test_races_can_raise():
    error = python(OVERLAP, FXTL_RACES=" Raise ", status=1).stderr.splitlines()[-1]
    assert error.startswith("fxtl_autopatch.RaceWarning: fxtl_autopatch: conflicting kernel")


def test_equal_or_nested_choices_are_no_race():
    code = """
        import fxtl_autopatch, torch
        from fxtl_autopatch._races.harness import Gate, crossed
        from torch.nn import attention
        from fxtl_autopatch._races.kernels import only
        from fxtl_autopatch._races.harness import Worker
        crossed(only("MATH"), only("MATH"))
        with attention.sdpa_kernel(attention.SDPBackend.MATH):
            Worker(only("FLASH_ATTENTION")(Gate(armed=False))).result()
        print(fxtl_autopatch.report()["races"])
    """
    assert python(code, FXTL_RACES="raise").stdout == "[]\n"
