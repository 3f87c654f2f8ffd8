"""Warnings of the races that remain, and the report of what was prevented."""

import json
import re

import pytest
from helpers import ROOT, last_json, needs_transformers, python

OVERLAP = """
import json, fxtl_autopatch
from fxtl_autopatch._races.loading import overlapping_dtype_scopes_of_a_loader
overlapping_dtype_scopes_of_a_loader()
print(json.dumps(fxtl_autopatch.report()))
"""


@pytest.mark.parametrize(("setting", "warnings"), [("", 1), ("off", 0)])
def test_one_warning_for_a_kind_even_with_warnings_as_errors(setting, warnings):
    done = python(OVERLAP, "-W", "error::RuntimeWarning", FXTL_RACES=setting)
    said = [line for line in done.stderr.splitlines() if "RaceWarning:" in line]
    assert len(said) == warnings
    for line in said:
        assert re.search(r":\d+ \(threads: Thread-\d+, Thread-\d+.*dtype", line)
    (race,) = last_json(done)["races"]
    assert race["kind"] == "overlapping model loads"


def test_races_can_raise():
    error = python(OVERLAP, FXTL_RACES=" Raise ", status=1).stderr.splitlines()[-1]
    assert error.startswith("fxtl_autopatch.RaceWarning: fxtl_autopatch: overlapping model")


@needs_transformers
@pytest.mark.parametrize(("enabled", "races"), [("", 1), ("model_loading", 0)])
def test_overlapping_loads(enabled, races):
    code = """
        import json, torch, fxtl_autopatch
        from patches.loading import Gate, crossed, loader, tiny_transformer
        loading = loader(tiny_transformer)
        loading(torch.float16)(Gate())()
        assert not fxtl_autopatch.report()["races"]
        crossed(loading(torch.float16), loading(torch.float32))
        print(json.dumps(fxtl_autopatch.report()))
    """
    done = python(code, FXTL_ENABLE=enabled, PYTHONPATH=ROOT / "tests")
    assert len(last_json(done)["races"]) == done.stderr.count("FXTL_ENABLE=model_loading") == races
    assert all("loading.py:" in race["where"] for race in last_json(done)["races"])


def test_the_report_counts_only_where_threads_meet():
    code = """
        import json, fxtl_autopatch
        from fxtl_autopatch._races import tracing, work
        work.first_call(), work.symbolic_trace(work.Gate())(), work.export(work.Gate())()
        print(json.dumps(fxtl_autopatch.report()))
        tracing.eager_module_during_symbolic_trace()
    """
    done = python(code, FXTL_REPORT=1)
    assert {patch["prevented"] for patch in last_json(done)["patches"].values()} == {0, None}
    patches = json.loads(done.stderr[done.stderr.index("]: {") + 3 :])["patches"]
    assert patches["fx_patcher"]["prevented"] > 0
    assert patches["code_generation"] == {
        "state": "applied",
        "prevented": None,
        "note": "cannot be counted cheaply",
    }


def test_each_process_that_imports_torch_reports():
    code = """
        import multiprocessing
        child = multiprocessing.get_context("fork").Process(target=__import__, args=("torch",))
        child.start(), child.join(300)
    """
    assert python(code, FXTL_REPORT="yes").stderr.count('"races": []') == 1
