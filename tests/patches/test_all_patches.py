"""What holds for the patches and their scenarios as a whole."""

import importlib
import os
import re

import pytest
from helpers import ROOT, environment, needs_stand_in, python

from fxtl_autopatch import _races
from fxtl_autopatch._patches import PATCHES

from .batches import run_batch
from .conftest import has_its_fault
from .scenarios import MEND_OUR_OWN

NEED_THE_NEWEST = ["sentence_transformers_loaded_side_by_side"]


def scenarios_of(patch):
    module = f"{PATCHES[patch].area}.test_{patch}" if patch else "test_without_a_patch"
    scenarios = importlib.import_module(f"patches.{module}").scenarios
    assert scenarios.patch == patch
    return scenarios.listed


def of_kind(kind, patches=(*PATCHES, None)):
    return [each for patch in patches for each in scenarios_of(patch) if each.kind == kind]


def test_every_patch_has_its_file_and_its_race():
    files = {f"{path.parent.name}/{path.stem}" for path in ROOT.glob("tests/patches/*/test_*.py")}
    assert files == {f"{patch.area}/test_{name}" for name, patch in PATCHES.items()}
    assert [each.patch for each in of_kind("race") if each.is_checks] == list(PATCHES)


def test_each_race_names_a_fault_that_not_just_any_error_matches():
    """The matrix also fails if a race shows its fault on none of the supported torches."""
    races = of_kind("race", PATCHES.keys() - MEND_OUR_OWN)
    assert [race.name for race in races if re.search(race.fault, "zzz")] == []


def test_each_limit_is_documented():
    text = (ROOT / "docs/limits.md").read_text()
    limits = [limit.name for limit in of_kind("limit")]
    assert sorted(re.findall(r"\[`(\w+)`\]", text)) == sorted(limits)


@pytest.mark.parametrize(("patch", "fault"), MEND_OUR_OWN.items())
def test_the_other_patches_do_harm_without(patch, fault):
    """FXTL_DISABLE would take those along, so this takes back the one patch."""
    code = f"""
        import fxtl_autopatch, torch, {PATCHES[patch].package}.race
        from fxtl_autopatch._races import harness
        from fxtl_autopatch._runtime import apply
        print(fxtl_autopatch.status()[{patch!r}]["state"])
        for target in apply.applied({patch!r}):
            target.undo()
        harness.SCENARIOS[{scenarios_of(patch)[0].name!r}].run()
    """
    done = python(code, status=None)
    if done.stdout.startswith("not_needed"):
        pytest.skip("this torch does not need it")
    assert done.returncode == 1 and re.search(fault, done.stderr)


@pytest.mark.long
@pytest.mark.skipif(
    "OLDER_LIBRARIES" not in os.environ, reason="the matrix installs them beside one torch"
)
def test_older_libraries():
    path = os.pathsep.join([os.environ["OLDER_LIBRARIES"], str(ROOT / "tests")])
    patches = ["model_loading", "accelerate_state", "peft_requests", "fast_tokenizers"]
    races = [race for race in of_kind("race", patches) if race.name not in NEED_THE_NEWEST]
    stock = run_batch(races, FXTL_DISABLE="1", PYTHONPATH=path)
    patched = run_batch(races, FXTL_ENABLE=",".join(patches), FXTL_STRICT="1", PYTHONPATH=path)
    assert {row["patch"] for row in stock.values() if has_its_fault(row)} == {*patches}
    assert [row["traceback"] for row in patched.values() if row["result"] != "ok"] == []


@pytest.mark.long
@needs_stand_in
@pytest.mark.parametrize("name", _races.ON_DEVICE)
def test_the_races_for_a_gpu_on_the_stand_in(stand_in_built, name):
    variables = environment(PYTHONPATH=ROOT / "tests")
    row = _races.run_on_device(name, "sim", "+stand_in", environment=variables)
    if row["detail"] == "this needs CUDA":
        pytest.skip(row["detail"])
    assert row["result"] == "ok", row.get("traceback", row["detail"])
