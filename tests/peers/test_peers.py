"""The quick ones among other projects' own tests."""

import sys

import pytest
from helpers import ROOT, run


@pytest.mark.once
@pytest.mark.long
def test_no_test_of_anyios_or_accelerates_is_lost():
    done = run(sys.executable, ROOT / "tests/peers/run_suites.py", "anyio", "accelerate", "--busy")
    assert done.stdout.count(": 0 lost of the ") == 2
