"""Warnings of the races that remain, and the report of what was prevented."""

import json
import re
import sys

import pytest
from helpers import last_json, python, run

pytestmark = pytest.mark.once
OVERLAP = """
import json, fxtl_autopatch
from fxtl_autopatch._patches.diagnostics.race_warnings.race import conflicting_kernel_choices
conflicting_kernel_choices()
print(json.dumps(fxtl_autopatch.report()))
"""


@pytest.mark.parametrize(("setting", "warnings"), [("", 1), ("off", 0)])
def test_one_warning_for_a_kind_even_with_warnings_as_errors(setting, warnings):
    done = python(OVERLAP, "-W", "error::RuntimeWarning", FXTL_RACES=setting)
    said = [line for line in done.stderr.splitlines() if "RaceWarning:" in line]
    assert len(said) == warnings
    for line in said:
        assert re.search(r"work.py:\d+ \(threads: Thread-\d+, Thread-\d+.*sdpa_kernel", line)
    (race,) = last_json(done)["races"]
    assert race["kind"] == "conflicting kernel choices"


def test_races_can_raise():
    error = python(OVERLAP, FXTL_RACES=" Raise ", status=1).stderr.splitlines()[-1]
    assert error.startswith("fxtl_autopatch.RaceWarning: fxtl_autopatch: conflicting kernel")


def test_equal_or_nested_choices_are_no_race():
    code = """
        import fxtl_autopatch
        from fxtl_autopatch._races.harness import Gate, crossed
        from torch.nn import attention
        from fxtl_autopatch._races.kernels import only
        from fxtl_autopatch._races.harness import Worker
        crossed(only("MATH"), only("MATH"))
        with attention.sdpa_kernel(attention.SDPBackend.MATH):
            Worker(only("FLASH_ATTENTION")(Gate(armed=False))).result()
        print(fxtl_autopatch.report()["races"])
    """
    assert python(code, FXTL_RACES="raise").stdout == "[]\n"


def test_a_late_fxtl_enable_is_named():
    code = "import os, torch; os.environ['FXTL_ENABLE'] = 'thread_seeds'"
    assert "FXTL_ENABLE was set after `import torch`" in python(code).stderr
    assert python(code, FXTL_ENABLE="all").stderr == ""


def test_the_report_counts_only_where_threads_meet():
    code = """
        import json, fxtl_autopatch
        from fxtl_autopatch._patches.tracing.fx_patcher import race as tracing
        from fxtl_autopatch._races import work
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


def test_the_summary_says_in_words_what_was_prevented_and_what_was_not():
    code = (
        OVERLAP
        + "from fxtl_autopatch._patches.tracing.fx_patcher import race as tracing\n"
        + "tracing.eager_module_during_symbolic_trace()"
    )
    said = python(code, FXTL_REPORT=" Summary ", FXTL_RACES="off").stderr
    prevented, seen = said[said.index("Prevented:") :].split("Seen and not prevented:")
    assert "modules being traced into another thread's graph (fx_patcher" in prevented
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
