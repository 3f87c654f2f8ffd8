"""Warnings of the races that remain, and the report of what was prevented."""

import json
import re

import pytest
from helpers import ROOT, last_json, needs_transformers, python

TWICE = """
import json, fxtl_autopatch
from fxtl_autopatch._races.switches import checkpoint_beside_a_draw
checkpoint_beside_a_draw(reentrant=True)
checkpoint_beside_a_draw(reentrant=False)
print(json.dumps(fxtl_autopatch.report()))
"""


@pytest.mark.parametrize(("setting", "warnings"), [("", 1), ("off", 0)])
def test_one_warning_for_a_kind_even_with_warnings_as_errors(setting, warnings):
    done = python(TWICE, "-W", "error::RuntimeWarning", FXTL_RACES=setting)
    said = [line for line in done.stderr.splitlines() if "RaceWarning:" in line]
    assert len(said) == warnings
    for line in said:
        assert re.search(r"switches.py:\d+ \(threads: Thread-\d+, MainThread.*gradient", line)
        assert line.endswith("Set FXTL_ENABLE=thread_seeds.")
    (race,) = last_json(done)["races"]
    assert (race["kind"], race["count"]) == ("checkpointing while another thread draws", 2)


def test_races_can_raise():
    error = python(TWICE, FXTL_RACES=" Raise ", status=1).stderr.splitlines()[-1]
    assert error.startswith("fxtl_autopatch.RaceWarning: fxtl_autopatch: checkpointing while")


def test_the_cure_silences_it():
    assert last_json(python(TWICE, FXTL_ENABLE="thread_seeds", FXTL_RACES="raise"))["races"] == []


def test_no_false_alarm():
    code = """
        import functools, threading, torch
        from torch.nn.functional import dropout
        from torch.utils import checkpoint as ck

        def elsewhere(work):
            thread = threading.Thread(target=work)
            thread.start(), thread.join(60)

        def draws_last(x):  # after the last tensor that is saved, where a recompute stops
            elsewhere(int)
            return dropout(x).sin() + torch.rand(64)

        def never_draws(x, first=[1]):
            if first:
                elsewhere(lambda: torch.rand(first.pop()))
            return x.sin()

        def nested(x):
            return dropout(ck.checkpoint(draws_last, dropout(x), use_reentrant=False))

        for block in (draws_last, never_draws, nested):
            for reentrant in (True, False):
                x = torch.ones(64, requires_grad=True)
                ck.checkpoint(block, x, use_reentrant=reentrant).sum().backward()
        print("quiet")
    """
    assert python(code, FXTL_RACES="raise").stdout == "quiet\n"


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
