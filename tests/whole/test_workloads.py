"""Free-running threads: the examples, a short soak, and the differential test.

test_docs.py runs the drafter."""

import re
import sys

import pytest
import torch
from helpers import ROOT, TORCH, needs_stand_in, needs_transformers, run

pytestmark = pytest.mark.once


@pytest.mark.skipif(torch.__version__ < "2.7", reason="one stock thread cannot compile the model")
def test_serving_pool():
    done = run(sys.executable, ROOT / "examples/serving_pool.py", "--tiny", "--requests=60")
    assert done.stdout == "60 of 60 responses are right\n"


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_examples_name_no_fix(example):
    assert "fxtl_autopatch" not in example.read_text()


@needs_transformers
def test_sweep():
    done = run(sys.executable, ROOT / "examples/sweep.py", "--tiny")
    assert done.stdout.count("as alone") == 4


def test_lightning_sweep():
    precisions = ["--precision", "32-true", "bf16-true", "64-true"]
    done = run(
        sys.executable, ROOT / "examples/lightning_sweep.py", *precisions, FXTL_RACES="raise"
    )
    assert done.stdout.count(", as alone\n") == 3


@needs_transformers
def test_fastapi_server():
    done = run(sys.executable, ROOT / "examples/fastapi_server.py")
    assert done.stdout == "200 of 200 responses are right\n"


@pytest.mark.long
@needs_transformers
@pytest.mark.parametrize(
    ("example", "fault"),
    [
        ("drafter_training.py --tiny --dropout=0.1 --steps=4 --lengths=16", "NOT clean"),
        ("sweep.py --tiny", "DIFFERS|Error"),
        ("lightning_sweep.py --precision 32-true bf16-true 64-true", "DIFFERS|Error"),
        ("fastapi_server.py", r"\b1?\d?\d of 200 responses|Error"),
        ("serving_pool.py --tiny --requests=12", "request failed"),
    ],
    ids=lambda value: value.split()[0],
)
def test_the_examples_go_wrong_on_stock(example, fault):
    """Their threads run freely, so each has several tries."""
    script, *options = example.split()
    command = sys.executable, ROOT / "examples" / script, *options
    tries = (run(*command, status=None, FXTL_DISABLE=1) for _ in range(20))
    failed = next((done for done in tries if done.returncode), None)
    assert failed and re.search(fault, failed.stdout + failed.stderr)


@pytest.mark.long
@needs_transformers
def test_some_architectures_are_built_as_on_stock():
    done = run(sys.executable, ROOT / "tests/whole/architectures.py", "--every=20")
    assert re.fullmatch(r"\d\d compared by values, .*; 0 that differ\n", done.stdout)


@pytest.mark.parametrize(("disable", "status"), [("", 0), ("1", 1)])
def test_the_four_rules_against_their_model(disable, status):
    done = run(
        sys.executable, ROOT / "tests/whole/four_rules.py", FXTL_DISABLE=disable, status=status
    )
    assert (
        "AssertionError: expected" in done.stderr if status else "follow the rules" in done.stdout
    )


@needs_stand_in
def test_drafter_on_device_threads(stand_in_built):
    options = [
        "--tiny",
        "--device=sim",
        "--reentrant",
        "--dropout=0.1",
        "--steps=4",
        "--lengths=16",
    ]
    code = "import runpy, sys, stand_in; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    example = ROOT / "examples/drafter_training.py"
    done = run(sys.executable, "-c", code, example, *options)
    assert done.stdout.endswith("\nclean\n")


@pytest.mark.long
def test_differential(stand_in_built):
    settings = [
        "alone",
        "ticking",
        "inside",
        "busy",
        "pool",
        "instrumented",
        "worker",
        *("idle pool", "to_thread", "unjoined"),
        *["device"] * (TORCH >= (2, 6)),
    ]
    command = [ROOT / "tests/whole/differential.py", "--programs=4", "--settings", *settings]
    assert run(sys.executable, *command).stdout.endswith(" 0 that differ\n")


@pytest.mark.long
@pytest.mark.parametrize("kind", ["turns", "overlap"])
def test_random_numbers_in_generated_programs(kind):
    done = run(sys.executable, ROOT / "tests/whole/random_programs.py", kind, "--programs=40")
    assert done.stdout.endswith(" 0 that differ\n")


@pytest.mark.long
def test_soak(stand_in_built):
    # Inductor's first C++ build alone would take longer than all the rest.
    options = ["--seconds=24", "--seed=1", "--short-threads=500", "--without=train_with_inductor"]
    done = run(sys.executable, ROOT / "tests/whole/soak.py", *options)
    assert done.stdout.endswith("\n0 failures\n")
