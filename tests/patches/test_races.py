"""Every scenario, on stock PyTorch and patched. `fxtl-autopatch check` runs a part of this set."""

import functools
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
from helpers import FOR_LIBRARIES, ROOT, TORCH, environment, needs_stand_in, python
from patches.neighbours import SETTINGS

from fxtl_autopatch import _races
from fxtl_autopatch._patches import PATCHES
from fxtl_autopatch._races.harness import SCENARIOS

FILES = "tracing compiling switches export autograd seeds streams loading gpu alone interruptions"
FILES += " sharing compiled_views views dtypes rare libraries trials turns quiet limits company"
EXTRA = [f"patches.{name}" for name in FILES.split()]
for module in [*(f"{patch.package}.race" for patch in PATCHES.values()), *EXTRA]:
    importlib.import_module(module)

OPT_IN = [name for name, patch in PATCHES.items() if patch.opt_in]
# The limits that only some versions have.
HAS_LIMIT = {
    "isolated_call_during_compiled_call": TORCH < (2, 15),
    "direct_get_state_during_a_collection": sys.version_info < (3, 12),
}
# Stock PyTorch passes these. They are the price of a patch that cures commoner programs.
GIVE_WAY = {
    "seeded_server_expects_the_main_threads_seed": "random_streams",
    "request_answers_before_its_thread_ends": "random_streams",
    "seeded_starter_hears_of_a_seed_by_an_event": "random_streams",
    "checkpoint_gets_its_mask_from_a_server": "random_streams",
    "functional_call_hands_its_layer_to_a_server": "shared_parameters",
    "raw_assignment_beside_a_swap": "shared_parameters",
}
# Beside the races of patches: what must hold when patched only, with opt-in patches, and on stock
# too; and the races that remain. Those that are "(alone)" have a test of their own.
KINDS = ("(fault)", "(opted in)", "(unharmed)", "(limit)")
NEED_THE_NEWEST = ["sentence_transformers_loaded_side_by_side"]
# These patches mend faults that the others would bring in.
MEND_OUR_OWN = {
    "thread_tracking": "lost its submitter's block",
    "autograd_threads": "lost its caller's state",
    "traced_imports": "(?i)import.result|IMPORT_NAME",
}


def about(*kinds):
    return [name for name, scenario in SCENARIOS.items() if scenario.patch in kinds]


def first_race(patch):
    return about(patch)[0]


def run_batch(names, modules, variables, *options):
    with tempfile.TemporaryFile("w+") as errors:
        variables = environment(**{"PYTHONPATH": ROOT / "tests", **variables})
        modules = (f"+{module}" for module in modules)
        rows = _races.run(*names, *modules, *options, environment=variables, errors=errors)
        found = {row["scenario"]: row for row in rows}
        errors.seek(0)
        assert list(found) == names, errors.read()
        return found


def uses_libraries(name):
    scenario = SCENARIOS[name.partition("@")[0]]
    home = getattr(scenario.run, "func", scenario.run).__module__
    return scenario.patch in FOR_LIBRARIES or home in ("patches.libraries", "patches.trials")


def run_scenarios(names, *options, **variables):
    found = {}
    if plain := [name for name in names if not uses_libraries(name)]:
        found |= run_batch(plain, EXTRA, variables, *options)
    if others := list(filter(uses_libraries, names)):
        found |= run_batch(others, [*EXTRA, "patches.preloaded"], variables, *options)
    return found


@pytest.fixture(scope="module")
def results(stand_in_built):
    def patched_column():
        opting_in = about(*OPT_IN, "(opted in)")
        by_default = [n for n in about(*PATCHES, *KINDS) if n not in opting_in]
        opted_in = run_scenarios(opting_in, FXTL_DISABLE="", FXTL_ENABLE=",".join(OPT_IN))
        return run_scenarios(by_default, FXTL_DISABLE="") | opted_in

    with ThreadPoolExecutor(2) as pool:
        patched = pool.submit(patched_column)
        stock = pool.submit(
            run_scenarios, about(*PATCHES, "(unharmed)", "(limit)"), FXTL_DISABLE="1"
        )
    if path := os.environ.get("MATRIX_RESULTS"):
        table = {"torch": torch.__version__, "python": sys.version.split()[0], "patches": {}}
        for patch in PATCHES:
            rows = [column.result()[first_race(patch)] for column in (stock, patched)]
            table["patches"][patch] = [rows[1]["state"], *(row["result"] for row in rows)]
        races = {name: stock.result()[name]["result"] for name in about(*PATCHES)}
        table["races"] = {n: r for n, r in races.items() if SCENARIOS[n].patch not in MEND_OUR_OWN}
        Path(path).write_text(json.dumps(table))
    return {"stock": stock.result(), "patched": patched.result()}


def outcome(results, column, name):
    row = results[column][name]
    if row["result"] == "skip":
        assert not row["detail"].startswith("it needs the package"), row["detail"]
        pytest.skip(row["detail"])
    print(row["traceback"])
    return row


def has_its_fault(row):
    """Whether it failed. Any failure but the scenario's own is an error of the test."""
    pattern = SCENARIOS[row["scenario"]].fault
    assert row["result"] == "ok" or (pattern and re.search(pattern, row["detail"])), row["detail"]
    return row["result"] == "fault"


@pytest.mark.parametrize("name", about(*PATCHES, *KINDS[:3]))
def test_patched_is_clean(results, name):
    row = outcome(results, "patched", name)
    assert row["result"] == "ok", row["detail"]


@pytest.mark.parametrize("name", about(*PATCHES, "(unharmed)"))
def test_stock_fails_only_in_the_way_that_the_scenario_is_about(results, name):
    patch = SCENARIOS[name].patch
    faulty = has_its_fault(outcome(results, "stock", name))
    if patch in PATCHES and name == first_race(
        patch
    ):  # it must fail exactly where the patch applies
        state = results["patched"][name]["state"]
        assert state in ("applied", "not_needed")
        assert faulty == (state == "applied" and patch not in MEND_OUR_OWN)


@pytest.mark.parametrize(
    ("patch", "fault"),
    MEND_OUR_OWN.items(),
)
def test_the_other_patches_do_harm_without(results, patch, fault):
    """FXTL_DISABLE would take those along, so this takes back the one patch."""
    if results["patched"][first_race(patch)]["state"] == "not_needed":
        pytest.skip("this torch does not need it")
    code = f"""
        import torch, {PATCHES[patch].package}.race
        from fxtl_autopatch._races import harness
        from fxtl_autopatch._runtime import apply
        for target in apply.applied({patch!r}):
            target.undo()
        harness.SCENARIOS[{first_race(patch)!r}].run()
    """
    assert re.search(fault, python(code, status=1).stderr)


@pytest.mark.parametrize("disable", ["", "1"])
def test_the_engine_may_change_threads_in_mid_race(disable):
    """It starts another whenever the last is not yet back in its pool, so keep that one busy."""
    code = """
        import threading, torch
        from fxtl_autopatch._patches.support.autograd_threads import race as tracing
        from fxtl_autopatch._races import harness
        busy, done = threading.Event(), threading.Event()

        def descend(depth):
            if not depth:
                busy.set()
                return harness.wait(done)
            with torch.enable_grad():
                loss = torch.ones((), requires_grad=True).clone()
                loss.register_hook(lambda _: descend(depth - 1))
                loss.backward()

        def expect_then_occupy(condition, otherwise):
            harness.expect(condition, otherwise)
            tracing.expect = harness.expect
            global worker
            worker = harness.Worker(lambda: descend(64))
            harness.wait(busy)

        tracing.expect = expect_then_occupy
        try:
            tracing.engine_thread_sees_its_callers_state()
        finally:
            done.set()
            worker.result()
        print("clean")
    """
    assert python(code, FXTL_DISABLE=disable).stdout.strip() == "clean"


def test_each_race_names_a_fault_that_not_just_any_error_matches():
    """The matrix also fails if a race shows its fault on none of the supported torches."""
    patterns = {name: SCENARIOS[name].fault for name in about(*PATCHES.keys() - MEND_OUR_OWN)}
    assert [name for name, fault in patterns.items() if re.search(fault, "zzz")] == []


@functools.cache
def both_columns(setting):
    names = about(f"(alone){setting}")
    with ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(run_scenarios, names, "--cold", FXTL_DISABLE=off) for off in ("1", "")]
    return {"stock": runs[0].result(), "patched": runs[1].result()}


@pytest.mark.parametrize("name", about("(alone)"))
@pytest.mark.parametrize(
    "setting", ["", *(pytest.param(each, marks=pytest.mark.once) for each in SETTINGS)]
)
def test_a_right_program_sees_no_difference(stand_in_built, setting, name):
    results = both_columns(setting)
    stock, patched = (outcome(results, column, name + setting) for column in ("stock", "patched"))
    assert stock["result"] == "ok", stock["detail"]
    assert (patched["result"], patched["detail"]) == ("ok", stock["detail"])


@pytest.mark.parametrize("name", about("(limit)"))
def test_limit_is_there_and_is_stocks_too(results, name):
    expected = HAS_LIMIT.get(name, True)
    assert has_its_fault(outcome(results, "patched", name)) == expected
    on_stock = has_its_fault(outcome(results, "stock", name))
    assert on_stock == (name not in GIVE_WAY) or not expected


def test_the_programs_that_give_way_are_right_without_the_patch(stand_in_built):
    rows = run_scenarios(list(GIVE_WAY), FXTL_DISABLE=",".join(GIVE_WAY.values()))
    assert [row["detail"] for row in rows.values() if row["result"] != "ok"] == []


def test_each_limit_is_documented():
    text = (ROOT / "docs/limits.md").read_text()
    assert sorted(re.findall(r"\[`(\w+)`\]", text)) == sorted(about("(limit)"))


@pytest.mark.skipif(
    "OLDER_LIBRARIES" not in os.environ,
    reason="the matrix installs them beside one torch",
)
def test_older_libraries(results):
    path = os.pathsep.join([os.environ["OLDER_LIBRARIES"], str(ROOT / "tests")])
    patches = {"model_loading", "accelerate_state", "peft_requests", "fast_tokenizers"}
    names = [name for name in about(*patches) if name not in NEED_THE_NEWEST]
    stock = run_scenarios(names, FXTL_DISABLE="1", PYTHONPATH=path)
    patched = run_scenarios(names, FXTL_ENABLE=",".join(patches), FXTL_STRICT="1", PYTHONPATH=path)
    assert {row["patch"] for row in stock.values() if has_its_fault(row)} == patches
    assert [row["traceback"] for row in patched.values() if row["result"] != "ok"] == []


@pytest.mark.once
@needs_stand_in
@pytest.mark.parametrize("name", _races.ON_DEVICE)
def test_the_races_for_a_gpu_on_the_stand_in(stand_in_built, name):
    variables = environment(PYTHONPATH=ROOT / "tests")
    row = _races.run_on_device(name, "sim", "+stand_in", environment=variables)
    assert row["result"] == "ok" or row["detail"] == "this needs CUDA", row.get(
        "traceback", row["detail"]
    )
