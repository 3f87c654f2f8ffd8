"""Every scenario, on stock PyTorch and patched. `fxtl-autopatch check` runs a part of this set."""

import importlib
import json
import os
import re
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from helpers import ROOT, environment

from fxtl_autopatch import _scenarios
from fxtl_autopatch._patches import PATCHES
from fxtl_autopatch._scenarios.harness import SCENARIOS

EXTRA = ["scenarios_alone", "scenarios_faults"]
for module in [*(f"{_scenarios.__name__}.{area}" for area in _scenarios.AREAS), *EXTRA]:
    importlib.import_module(module)

TORCH = tuple(map(int, torch.__version__.split(".")[:2]))
# The limits that only some versions have.
HAS_LIMIT = {
    "graph_break_during_fullgraph_call": (2, 12) <= TORCH < (2, 15),
    "isolated_call_during_compiled_call": TORCH < (2, 15),
    "guard_skipping_during_a_call": TORCH < (2, 15),
}


def about(*kinds):
    return [name for name, (kind, _) in SCENARIOS.items() if kind in kinds]


def first_race(patch):
    return about(patch)[0]


@pytest.fixture(scope="module")
def results():
    def column(names, **variables):
        with tempfile.TemporaryFile("w+") as errors:
            rows = _scenarios.run(
                *names,
                *(f"+{module}" for module in EXTRA),
                environment=environment(PYTHONPATH=ROOT / "tests", **variables),
                errors=errors,
            )
            found = {row["scenario"]: row for row in rows}
            errors.seek(0)
            return found, errors.read()

    with ThreadPoolExecutor(2) as pool:
        patched = pool.submit(column, list(SCENARIOS), FXTL_DISABLE="")
        stock = pool.submit(column, about(*PATCHES, "(alone)"), FXTL_DISABLE="1")
    assert patched.result()[0].keys() == SCENARIOS.keys(), patched.result()[1]
    if path := os.environ.get("MATRIX_RESULTS"):
        table = {"torch": torch.__version__, "python": sys.version.split()[0], "patches": {}}
        for patch in PATCHES:
            rows = [column.result()[0][first_race(patch)] for column in (stock, patched)]
            table["patches"][patch] = [rows[1]["state"], *(row["result"] for row in rows)]
        Path(path).write_text(json.dumps(table))
    return {"stock": stock.result(), "patched": patched.result()}


def outcome(results, column, name):
    rows, errors = results[column]
    if rows[name]["result"] == "skip":
        pytest.skip(rows[name]["detail"])
    print(errors.partition(f"--- {name}\n")[2].partition("\n--- ")[0])
    return rows[name]


@pytest.mark.parametrize("name", about(*PATCHES, "(fault)"))
def test_patched_is_clean(results, name):
    row = outcome(results, "patched", name)
    assert row["result"] == "ok", row["detail"]


@pytest.mark.parametrize("patch", PATCHES)
def test_stock_has_the_fault_exactly_where_the_patch_applies(results, patch):
    state = results["patched"][0][first_race(patch)]["state"]
    assert state in ("applied", "not_needed")
    # This one mends a fault that the others would bring in; test_hook.py shows it.
    faulty = state == "applied" and patch != "autograd_threads"
    assert (outcome(results, "stock", first_race(patch))["result"] == "fault") == faulty


@pytest.mark.parametrize("name", about("(alone)"))
def test_one_thread_sees_no_difference(results, name):
    stock, patched = (outcome(results, column, name) for column in ("stock", "patched"))
    assert stock["result"] == "ok", stock["detail"]
    assert (patched["result"], patched["detail"]) == ("ok", stock["detail"])


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.xfail(HAS_LIMIT.get(name, True), reason="a limit"))
        for name in about("(limit)")
    ],
)
def test_limit(results, name):
    assert outcome(results, "patched", name)["result"] == "ok"


def test_each_limit_is_documented():
    documented = re.findall(r"Scenario: `(\w+)`", (ROOT / "docs/limits.md").read_text())
    assert sorted(documented) == sorted(about("(limit)"))
