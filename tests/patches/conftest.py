"""Makes a test of each scenario that a file lists. The selected ones all run in one go."""

import json
import os
import re
import sys
from pathlib import Path

import pytest
import torch

from .batches import run_all
from .scenarios import MEND_OUR_OWN, Scenarios


def pytest_pycollect_makeitem(collector, name, obj):
    if not isinstance(obj, Scenarios):
        return None
    return [_test_of(collector, scenario) for scenario in obj.listed]


def _test_of(collector, scenario):
    def test(results):
        _judge(scenario, results[scenario.name])

    item = pytest.Function.from_parent(collector, name=scenario.name, callobj=test)
    item.scenario = scenario
    item.add_marker(pytest.mark.xdist_group("scenarios"))  # one process runs them all
    if scenario.has_company:
        item.add_marker(pytest.mark.long)
    if scenario.is_checks:
        item.add_marker(pytest.mark.check)
    return item


@pytest.fixture(scope="session")
def results(request, stand_in_built):
    scenarios = [item.scenario for item in request.session.items if hasattr(item, "scenario")]
    found = run_all(scenarios)
    if path := os.environ.get("MATRIX_RESULTS"):
        Path(path).write_text(json.dumps(_for_the_matrix(scenarios, found)))
    return found


def _for_the_matrix(scenarios, results):
    table = {"torch": torch.__version__, "python": sys.version.split()[0]}
    table |= {"patches": {}, "races": {}}
    for scenario in (each for each in scenarios if each.kind == "race"):
        stock, patched = (results[scenario.name][column] for column in ("stock", "patched"))
        if scenario.is_checks:
            table["patches"][scenario.patch] = [
                patched["state"],
                stock["result"],
                patched["result"],
            ]
        if scenario.patch not in MEND_OUR_OWN:
            table["races"][scenario.name] = stock["result"]
    return table


def has_its_fault(row):
    """Whether it failed. Any failure but the scenario's own is an error of the test."""
    is_its_own = row["fault"] and re.search(row["fault"], row["detail"])
    assert row["result"] != "fault" or is_its_own, row["traceback"] or row["detail"]
    return row["result"] == "fault"


def _judge(scenario, rows):
    patched, stock = rows["patched"], rows.get("stock", rows["patched"])
    if scenario.kind != "limit":
        assert patched["result"] != "fault", patched["traceback"] or patched["detail"]
    on_stock = has_its_fault(stock)
    for row in (row for row in rows.values() if row["result"] == "skip"):
        assert not row["detail"].startswith("it needs the package"), row["detail"]
        pytest.skip(row["detail"])
    if scenario.kind == "as_on_stock":
        assert patched["detail"] == stock["detail"]
    elif scenario.kind == "limit":
        assert has_its_fault(patched) == scenario.only_if
        assert on_stock != scenario.right_on_stock or not scenario.only_if
        assert not (scenario.right_on_stock and has_its_fault(rows["without its patch"]))
    elif scenario.is_checks:  # it must fail exactly where the patch applies
        assert patched["state"] in ("applied", "not_needed")
        assert on_stock == (patched["state"] == "applied" and scenario.patch not in MEND_OUR_OWN)
