"""The report of what was prevented."""

import json
import sys

import pytest
from helpers import last_json, python, run
from patches.diagnostics.test_race_warnings import OVERLAP

pytestmark = pytest.mark.once


def test_a_late_fxtl_enable_is_named():
    code = "import os, torch; os.environ['FXTL_ENABLE'] = 'thread_seeds'"
    assert "FXTL_ENABLE was set after `import torch`" in python(code).stderr
    assert python(code, FXTL_ENABLE="all").stderr == ""


def test_the_report_counts_only_where_threads_meet():
    code = """
        import json, fxtl_autopatch, torch
        from fxtl_autopatch._patches.compiling.stale_guards import race
        from fxtl_autopatch._races import work
        work.first_call(), work.symbolic_trace(work.Gate())(), work.export(work.Gate())()
        print(json.dumps(fxtl_autopatch.report()))
        race.value_changed_during_a_compile()
    """
    done = python(code, FXTL_REPORT=1)
    assert {patch["prevented"] for patch in last_json(done)["patches"].values()} == {0, None}
    patches = json.loads(done.stderr[done.stderr.index("]: {") + 3 :])["patches"]
    assert patches["stale_guards"]["prevented"] == 1
    assert patches["code_generation"] == {
        "state": "applied",
        "prevented": None,
        "note": "its race leaves no event to count",
    }


COUNTS = """
import json, logging, fxtl_autopatch, torch
from whole import everyday_steps as steps
logging.disable(logging.CRITICAL)
{}
print(json.dumps(fxtl_autopatch.report()))
"""
ONE_THREAD = """
import random, lightning, transformers
from fxtl_autopatch._runtime import apply
from patches.libraries import test_accelerate_state as trainers, test_lightning_folders as trials
from patches.libraries.test_peft_requests import with_adapters
apply.import_targets(libraries=True)
for number, step in enumerate(dict.fromkeys(steps.STEPS)):
    if step not in (steps.trace, steps.swap_weights, steps.fork, steps.set_globally):
        try:  # those start threads or processes, or change what the other steps do
            step(random.Random(number))
        except Exception:  # this torch lacks the feature, or the step is about an error
            pass
trainers.train(trainers.trainer(trainers.arguments()))
with_adapters("first")(steps.torch.ones(2, 4), adapter_names=["first"] * 2)
trials.lone_trainer_and_tokenizer()
"""
NO_RACE = """
from concurrent.futures import ThreadPoolExecutor
from torch.utils.flop_counter import FlopCounterMode
net, x = steps.Net(), torch.ones(2, 4)
compiled = torch.compile(net, backend="aot_eager")
compiled(x)
with ThreadPoolExecutor(2) as pool, FlopCounterMode(display=False):
    list(pool.map(lambda seed: (torch.manual_seed(seed), torch.rand(1), net(x)), range(8)))
with ThreadPoolExecutor(2) as pool:
    list(pool.map(compiled, [x] * 8))
"""


def counts(program):
    patches = last_json(python(COUNTS.format(program)))["patches"]
    return {name: patch["prevented"] for name, patch in patches.items()}


def test_every_count_stays_0_in_one_thread():
    found = counts(ONE_THREAD)
    assert [name for name, count in found.items() if count] == []
    assert list(found.values()).count(0) > 6


def test_threads_that_have_no_race_are_credited_nothing():
    assert [name for name, count in counts(NO_RACE).items() if count] == []


def test_each_process_that_imports_torch_reports():
    code = """
        import multiprocessing
        child = multiprocessing.get_context("fork").Process(target=__import__, args=("torch",))
        child.start(), child.join(300)
    """
    assert python(code, FXTL_REPORT="yes").stderr.count('"races": []') == 1


def test_the_summary_says_in_words_what_was_prevented_and_what_was_not():
    code = (
        OVERLAP
        + "from fxtl_autopatch._patches.compiling.stale_guards import race\n"
        + "race.value_changed_during_a_compile()"
    )
    said = python(code, FXTL_REPORT=" Summary ", FXTL_RACES="off").stderr
    prevented, seen = said[said.index("Prevented:") :].split("Seen and not prevented:")
    assert "a value that changed as it compiled (stale_guards, counted 1)" in prevented
    assert "neither prevented nor seen" in seen
    assert "conflicting kernel choices at " in seen


def test_forkserver_children_report(tmp_path):
    (tmp_path / "job.py").write_text(
        "import multiprocessing, torch\n"
        "if __name__ == '__main__':\n"
        "    context = multiprocessing.get_context('forkserver')\n"
        "    context.set_forkserver_preload(['torch'])\n"
        "    child = context.Process(target=int)\n"
        "    child.start(), child.join(300), print(child.pid)\n"
    )
    done = run(sys.executable, tmp_path / "job.py", FXTL_REPORT=1)
    assert done.stderr.count(f"fxtl_autopatch[{done.stdout.strip()}]: {{") == 1


def test_a_script_can_demand_a_patch_by_name():
    code = "import fxtl_autopatch; fxtl_autopatch.assert_active('Thread-Seeds')"
    assert "Set FXTL_ENABLE=thread_seeds" in python(code, status=1).stderr
    off = python(code, status=1, FXTL_ENABLE="all", FXTL_DISABLE="random_streams").stderr
    assert "FXTL_DISABLE turns it off (unsafe without random_streams)" in off
    assert python(code, FXTL_ENABLE="thread_seeds").stderr == ""
