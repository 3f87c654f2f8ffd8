"""One thread a GPU, through torch's real CUDA code."""

import json
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import gpus
import pytest
from helpers import ROOT, cli, environment, python, run

from fxtl_autopatch import _races

HERE = ROOT / "tests" / "gpu"
# For each file of scenarios, the module that brings them in.
FILES = {
    HERE / "on_gpus.py": "on_gpus",
    HERE / "graphs.py": "graphs",
    ROOT / "fxtl_autopatch/_races/graphs_on_device.py": "graphs",
}
FURTHER = {
    name: module
    for file, module in FILES.items()
    for name in re.findall(r"^@scenario.*\ndef (\w+)", file.read_text(), re.MULTILINE)
}


@pytest.fixture(scope="module")
def on_gpus():
    try:
        return gpus.variables()
    except gpus.NoGpus as reason:
        (pytest.fail if os.environ.get("GPU_TESTS_MUST_RUN") else pytest.skip)(str(reason))


@pytest.mark.parametrize("name", FURTHER)
def test_race(on_gpus, name):
    path = os.pathsep.join(map(str, (HERE, HERE.parent)))

    def race(disable):
        variables = environment(PYTHONPATH=path, FXTL_DISABLE=disable, **on_gpus)
        return _races.run_on_device(name, "cuda", f"+{FURTHER[name]}", environment=variables)

    with ThreadPoolExecutor(2) as pool:
        patched, stock = pool.map(race, ["", "1"])
    if patched["result"] == "skip":
        pytest.skip(patched["detail"])
    assert patched["result"] == "ok", patched.get("traceback", patched["detail"])
    assert stock["result"] == ("fault" if patched["fault"] else "ok"), stock["detail"]
    assert re.search(patched["fault"], stock["detail"])


# These fail on stock PyTorch, and are the quickest of check's races.
QUICK = ["checkpointed_dropout", "five_shapes_on_each_gpu", "bare_cuda_on_each_gpu"]
QUICK += ["seeded_trainers_on_gpus"]


@pytest.mark.parametrize("schedule", [[], ["--free"]], ids=["scheduled", "free"])
def test_generated_programs_draw_what_processes_do(on_gpus, schedule):
    command = [ROOT / "tests/whole/gpu_programs.py", "--programs=40", *schedule]
    assert run(sys.executable, *command, **on_gpus).stdout == "0 of 40 programs differ\n"


def test_check_passes_with_several_gpus(on_gpus):
    done = cli("check", "--json", "--device=cuda", "--only", *QUICK, status=None, **on_gpus)
    races = json.loads(done.stdout)["races"]
    assert [race for race in races if race["patched"]["result"] != "ok"] == []
    judged = [race["patched"]["detail"] for race in races if race["scenario"] == QUICK[0]]
    assert judged == ["values not judged: this GPU's kernels compute nothing" if on_gpus else ""]
    on_stock = {race["patch"] for race in races if race["stock"]["result"] == "fault"}
    assert on_stock >= {"random_state", "random_streams", "recompile_limits", "current_gpu"}


@pytest.mark.parametrize(
    "name", [name for name in _races.ON_DEVICE if name not in (*QUICK, *FURTHER)]
)
def test_the_other_races_of_check(on_gpus, name):
    row = _races.run_on_device(name, "cuda", environment=environment(**on_gpus))
    assert row["result"] == "ok", row.get("traceback", row["detail"])


def test_check_passes_with_one_gpu(on_gpus):
    names = ["seeded_trainers_on_gpus", "bare_cuda_on_each_gpu"]
    done = cli("check", "--device=cuda", "--only", *names, CUDA_VISIBLE_DEVICES=0, **on_gpus)
    assert done.stdout.endswith(" 0 patched.\n")


def test_example(on_gpus):
    options = ["--tiny", "--device=cuda", "--reentrant", "--dropout=0.1", "--lengths", "16", "24"]
    example = ROOT / "examples/drafter_training.py"
    # Pretend kernels compute nothing, so there the steps may differ.
    done = run(sys.executable, example, *options, status=None if on_gpus else 0, **on_gpus)
    clean = re.findall(r" 0 errors, \d+ steps that differ, 0 eager calls", done.stdout)
    assert len(clean) == 2, done.stdout + done.stderr


def test_differential(on_gpus):
    command = [ROOT / "tests/whole/differential.py", "--programs=8", "--settings=gpu"]
    assert run(sys.executable, *command, **on_gpus).stdout.endswith(" 0 that differ\n")


def test_the_four_rules_against_their_model(on_gpus):
    done = run(sys.executable, ROOT / "tests/whole/four_rules.py", "--device=cuda:0", **on_gpus)
    assert done.stdout == "200 programs follow the rules\n"


def test_importing_triton_does_not_import_torch(on_gpus):
    code = "import sys, triton; print('torch' in sys.modules, triton.runtime.Autotuner.nargs)"
    assert python(code).stdout.startswith("False <property")


def test_seeding_in_threads_does_not_start_cuda(on_gpus):
    code = """
        import threading, torch
        thread = threading.Thread(target=lambda: (torch.manual_seed(1), torch.rand(1)))
        thread.start(), thread.join(60)
        print(torch.cuda.is_initialized(), torch.cuda.initial_seed())
    """
    assert python(code, **on_gpus).stdout == "False 1\n"
