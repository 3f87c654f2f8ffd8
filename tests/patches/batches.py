"""Runs many scenarios for the price of a few start-ups: each is a fork of one interpreter."""

import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

from helpers import FOR_LIBRARIES, ROOT, environment

from fxtl_autopatch import _races
from fxtl_autopatch._patches import PATCHES


def columns_of(scenario):
    """The ways in which it is to run."""
    found = ["patched"] + ["stock"] * (scenario.kind != "when_patched")
    return found + ["without its patch"] * scenario.right_on_stock


def _variables(scenario, column):
    if column == "patched" and scenario.patch and PATCHES[scenario.patch].opt_in:
        return (("FXTL_ENABLE", scenario.patch),)
    return (("FXTL_DISABLE", {"stock": "1", "patched": ""}.get(column, scenario.patch)),)


def run_batch(scenarios, **variables):
    """Each scenario's row of results, by its name. They must all start cold, or none."""
    names = [scenario.name for scenario in scenarios]
    modules = dict.fromkeys(scenario.module for scenario in scenarios)
    options = [f"+{module}" for module in modules]
    options += ["+patches.preloaded"] * (scenarios[0].patch in FOR_LIBRARIES)
    options += ["--cold"] * (scenarios[0].kind == "as_on_stock")
    with tempfile.TemporaryFile("w+") as errors:
        variables = environment(**{"PYTHONPATH": ROOT / "tests", **variables})
        rows = _races.run(*names, *options, environment=variables, errors=errors)
        found = {row["scenario"]: row for row in rows}
        errors.seek(0)
        assert list(found) == names, errors.read()
        return found


def run_all(scenarios):
    """Each scenario's rows, by its name and then by column."""
    batches = defaultdict(list)
    for scenario in scenarios:
        for column in columns_of(scenario):
            start = scenario.patch in FOR_LIBRARIES, scenario.kind == "as_on_stock"
            batches[column, _variables(scenario, column), start].append(scenario)
    results = defaultdict(dict)
    with ThreadPoolExecutor(2) as pool:
        longest_first = sorted(batches, key=lambda key: -len(batches[key]))
        runs = {key: pool.submit(run_batch, batches[key], **dict(key[1])) for key in longest_first}
    for (column, *_), run in runs.items():
        for name, row in run.result().items():
            results[name][column] = row
    return results
