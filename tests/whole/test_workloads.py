"""Free-running threads: the serving example and a short soak. test_docs.py runs the drafter."""

import sys

import pytest
import torch
from helpers import ROOT, run


@pytest.mark.skipif(torch.__version__ < "2.7", reason="one stock thread cannot compile the model")
def test_serving_pool():
    done = run(sys.executable, ROOT / "examples/serving_pool.py", "--tiny", "--requests=60")
    assert done.stdout == "60 of 60 responses are right\n"


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_examples_name_no_fix(example):
    assert "fxtl" not in example.read_text().lower()


def test_soak():
    # Inductor's first C++ build alone would take longer than all the rest.
    options = ["--seconds=24", "--seed=1", "--short-threads=500", "--without=train_with_inductor"]
    done = run(sys.executable, ROOT / "tests/soak.py", *options)
    assert done.stdout.endswith("\n0 failures\n")
