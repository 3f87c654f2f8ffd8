"""`status`, `check` and `run`."""

import json
import math
import re
import signal
import stat
import subprocess
import sys
import zipapp
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import PROBE, TIMEOUT, cli, environment, python, run, uv

import fxtl_autopatch
from fxtl_autopatch._cli import check
from fxtl_autopatch._cli.environment import why_not_loaded
from fxtl_autopatch._patches import AREAS, PATCHES

pytestmark = pytest.mark.once
BY_DEFAULT = [name for name, patch in PATCHES.items() if not patch.opt_in]


def fits(done):
    return max(map(len, done.stdout.splitlines())) < 80


@pytest.mark.parametrize("arguments", [["--help"], ["check", "-h"], ["run", "--help"]])
def test_help(arguments):
    done = cli(*arguments, COLUMNS=80)
    assert done.stdout.startswith("usage: fxtl-autopatch") and fits(done)


@pytest.mark.parametrize("arguments", [["nonsense"], ["run"], ["run", "-m"], ["run", "-x"]])
def test_bad_arguments(arguments):
    assert "error:" in cli(*arguments, status=2).stderr


def test_status_is_the_default_and_fits_a_screen():
    done = cli()
    assert fits(done) and done.stdout.startswith("Protected.\n") and done.stdout.count("\n") <= 24
    assert "installed, ran" in " ".join(done.stdout.split()) and "Still shared" in done.stdout
    assert all(f"\n{area} " in done.stdout for area in AREAS)


def test_verbose_status_lists_every_patch():
    done = cli("status", "--verbose")
    assert fits(done) and all(f"\n{name} " in done.stdout for name in PATCHES)


def test_check_says_why_stock_passes_as_status_does():
    patches = json.loads(cli("status", "--json").stdout)["patches"]
    name = next(name for name, patch in patches.items() if patch["state"] == "not_needed")
    said = " ".join(cli("check", "--only", name, "autograd_threads").stdout.split())
    assert f"(not needed: {patches[name]['reason']})" in said and "(it mends what" in said


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("1", "FXTL_DISABLE=1 is set"),
        ("loading,node_meta", "FXTL_DISABLE turns off node_meta, loading"),
        ("node_meta", "FXTL_DISABLE turns off node_meta"),
    ],
)
def test_status_when_disabled(value, cause):
    report = json.loads(cli("status", "--json", status=1, FXTL_DISABLE=value).stdout)
    assert list(report) == [
        *("protected", "python", "torch", "fxtl_autopatch", "pth", "patches", "problems", "opt_in")
    ]
    assert list(report["patches"]) == BY_DEFAULT
    assert list(report["opt_in"]) == [name for name in PATCHES if name not in BY_DEFAULT]
    assert report["problems"] == [{"cause": cause, "cure": "unset FXTL_DISABLE"}]
    assert report["patches"]["node_meta"]["state"] == "disabled"
    assert report["pth"]["ran"] and not report["protected"]


def test_status_and_check_with_nothing_optional_installed(new_venv, dist, libraries, tmp_path):
    """Some of torch's modules need a package that torch does not bring, such as onnxscript."""
    optional = ("onnx", "numpy", "triton", "tqdm", "anyio", "lightning", "pytorch_lightning")
    optional += ("transformers", "diffusers", "accelerate", "peft")
    (bare := tmp_path / "bare").mkdir()
    for item in libraries.iterdir():
        if not item.name.startswith(optional):
            (bare / item.name).symlink_to(item)
    env = new_venv(bare).install(dist["wheel"])
    report = json.loads(cli("status", "--json", interpreter=env.python).stdout)
    assert report["protected"] and report["patches"]["onnx_export"]["state"] == "applied"
    races = ("context_parallel", "onnx_export")
    report = json.loads(cli("check", "--json", "--only", *races, interpreter=env.python).stdout)
    assert report["clean"]


def test_status_and_check_without_torch(new_venv, dist):
    env = new_venv().install(dist["wheel"])
    uv("pip", "install", "--python", env.python, "importlib-metadata")
    done = cli(interpreter=env.python, status=1)
    assert "Cause: torch is not installed\nCure:  pip install torch" in done.stdout
    done = cli("check", interpreter=env.python, status=1)
    assert "torch is not installed" in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("flags", "command"),
    [
        ({"st_flags": stat.UF_HIDDEN}, "chflags nohidden"),
        ({"st_file_attributes": stat.FILE_ATTRIBUTE_HIDDEN}, "attrib -H"),
    ],
)
def test_status_of_a_hidden_pth(monkeypatch, flags, command):
    # Only macOS and Windows have the flags, so this is a stand-in for the file.
    hidden = SimpleNamespace(stat=lambda: SimpleNamespace(**flags))
    monkeypatch.delenv("FXTL_DISABLE", raising=False)
    monkeypatch.setattr(fxtl_autopatch, "_pth_ran", False)
    monkeypatch.setattr(sys, "meta_path", [])
    cause, cure = why_not_loaded(hidden)
    assert "marked hidden" in cause and cure.startswith(command)


def test_check_fails_when_disabled():
    # test_docs.py runs all the races, enabled, as the README does.
    done = cli("check", "--json", "--only", "fx_patcher", "node_meta", status=1, FXTL_DISABLE=1)
    report = json.loads(done.stdout)
    assert [race["patched"]["result"] for race in report["races"]] == ["fault", "fault"]
    assert not report["clean"] and "2/2" in done.stderr


def test_check_of_some_races_alone():
    report = json.loads(cli("check", "--json", "--only", "FX-Patcher", "node_meta").stdout)
    assert [race["patch"] for race in report["races"]] == ["fx_patcher", "node_meta"]
    assert (
        "no patch or area called 'nonsense'" in cli("check", "--only", "nonsense", status=2).stderr
    )


def test_check_for_a_gpu_without_one_says_so():
    done = cli("check", "--device", "cuda", status=1, CUDA_VISIBLE_DEVICES="")
    assert "sees no GPU" in done.stderr and not done.stdout


def test_check_prints_the_races_on_a_gpu_in_full(monkeypatch, capsys):
    def on_device(name, device, environment):
        fault = name == "first_launch_in_two_threads" and not environment
        failed = {"result": "fault", "detail": "word " * 30 + "end", "traceback": "the traceback"}
        return {"scenario": name, **(failed if fault else {"result": "ok", "detail": ""})}

    monkeypatch.setattr(check, "_gpus", lambda: ["A Card"])
    monkeypatch.setattr(check, "_on_the_cpu", lambda patches: [])
    monkeypatch.setattr(check._races, "run_on_device", on_device)
    assert check.main(as_json=False, device="cuda") == 1
    said = " ".join(capsys.readouterr().out.split())
    assert all(part in said for part in ("A Card", "end the traceback", "1 patched"))
    rounds = math.ceil(2 * len(check.ON_DEVICE) / 12)
    assert rounds * check._races.TIME_LIMIT < 9 * 60


def test_diff_shows_every_function_that_was_changed():
    code = """
        import gc, types, fxtl_autopatch
        from fxtl_autopatch._rewrite.recompile import original_code
        fxtl_autopatch.assert_active()
        for f in [f for f in gc.get_objects() if type(f) is types.FunctionType]:
            if original_code(f) is not f.__code__:
                print(f"{f.__globals__['__name__']}.{f.__qualname__}")
    """
    changed, shown = python(code).stdout.split(), cli("diff").stdout
    assert len(changed) > 50 and [name for name in changed if f"\n+++ {name} (" not in shown] == []
    outside, inside = shown.partition("\n---")[0].split("# In torch")
    assert "importlib._bootstrap._get_module_lock" in outside and "\ntorch." not in outside
    assert "torch.fx.traceback.current_meta has a value for each thread (node_meta)" in inside
    assert "torch._dynamo.trace_rules._recompile_re skips" in inside


def test_diff_shows_a_function_once_with_the_edits_of_all_patches():
    pieces = cli("diff").stdout.split("\n--- ")
    (shown,) = [piece for piece in pieces if ".ConvertFrameAssert.__call__ (" in piece]
    assert re.search(r"\(.*global_settings, .*stale_guards.*\)", shown)
    assert "_fxtl_attempts()" in shown and "_fxtl_traced()" in shown


def test_diff_into_a_pipe_that_closes_early():
    done = run("sh", "-c", '"$0" -m fxtl_autopatch diff | head -n 1', sys.executable)
    assert len(done.stdout.splitlines()) == 1 and "BrokenPipeError" not in done.stderr


def test_diff_of_one_patch():
    shown = cli("diff", "Node-Meta", "thread_seeds").stdout
    assert set(re.findall(r"^\+\+\+ .* \((\w+)\)$", shown, re.MULTILINE)) == {"node_meta"}
    assert "thread_seeds has changed nothing" in shown
    assert "no patch or area called 'nonsense'" in cli("diff", "nonsense", status=2).stderr
    assert "FXTL_DISABLE is set" in cli("diff", status=1, FXTL_DISABLE=1).stderr


@pytest.fixture
def no_pth(new_venv, libraries, dist, tmp_path):
    """Options for `cli` in an environment that has the package from `--target`."""
    env = new_venv(libraries).install("--target", tmp_path / "target", dist["wheel"])
    return {"interpreter": env.python, "PYTHONPATH": tmp_path / "target", "cwd": tmp_path}


def test_target_is_reported_and_run_covers_it_and_its_children(no_pth, tmp_path):
    said = " ".join(cli("status", status=1, **no_pth).stdout.split())
    assert "is not in a site directory" in said and "fxtl_autopatch run" in said
    child = f"{PROBE}\nprint(probe())"
    (tmp_path / "job.py").write_text(
        f"{child}\nimport subprocess, sys\nsys.stdout.flush()\n"
        f"subprocess.run([sys.executable, '-c', {child!r}])"
    )
    assert cli("run", "job.py", **no_pth).stdout.split() == ["True", "True"]


@pytest.mark.parametrize("flags", [[], ["-S"]])
@pytest.mark.parametrize("program", [["job.py"], ["-m", "job"], ["job.pyz"]])
def test_run_passes_arguments_and_exit_status(no_pth, tmp_path, flags, program):
    code = "import sys; print(__name__, 'fxtl' in repr(sys.meta_path), sys.argv[1:]); sys.exit(7)"
    (tmp_path / "app").mkdir()
    for file in ("job.py", "app/__main__.py"):
        (tmp_path / file).write_text(code)
    zipapp.create_archive(tmp_path / "app", tmp_path / "job.pyz")
    command = [no_pth.pop("interpreter"), *flags, "-m", "fxtl_autopatch", "run", *program]
    done = run(*command, "--help", "a b", "--json", status=7, **no_pth)
    assert done.stdout == "__main__ True ['--help', 'a b', '--json']\n"


@pytest.mark.parametrize("flag", ["-E", "-I"])
def test_run_in_this_process_gives_a_script_what_python_does(tmp_path, flag):
    (tmp_path / "real").mkdir()
    (tmp_path / "real/job.py").write_text("import sys; print(sys.path, type(__builtins__))")
    (tmp_path / "job.py").symlink_to("real/job.py")
    through_run = run(sys.executable, flag, "-m", "fxtl_autopatch", "run", "job.py", cwd=tmp_path)
    assert through_run.stdout == run(sys.executable, flag, "job.py", cwd=tmp_path).stdout


def test_run_in_this_process_finds_a_module_in_the_current_folder(tmp_path):
    (tmp_path / "job.py").write_text("print(__name__)")
    command = Path(sys.executable).with_name("fxtl-autopatch")
    assert (
        run(sys.executable, "-E", command, "run", "-m", "job", cwd=tmp_path).stdout == "__main__\n"
    )


def test_run_keeps_the_users_sitecustomize(no_pth, tmp_path):
    (tmp_path / "target" / "sitecustomize.py").write_text("mine = True")
    (tmp_path / "job.py").write_text("import sitecustomize; print(sitecustomize.mine)")
    assert cli("run", "job.py", **no_pth).stdout == "True\n"


def test_run_passes_signals(tmp_path):
    (tmp_path / "job.py").write_text("import time; print('ready', flush=True); time.sleep(300)")
    command = [sys.executable, "-m", "fxtl_autopatch", "run", "job.py"]
    with subprocess.Popen(command, cwd=tmp_path, env=environment(), stdout=subprocess.PIPE) as job:
        assert job.stdout.readline() == b"ready\n"  # or the job ends, after its own 300 seconds
        job.terminate()
        assert job.wait(TIMEOUT) == -signal.SIGTERM


def test_only_the_command_line_imports_importlib_metadata():
    code = "import sys, torch; print('importlib_metadata' in sys.modules)"
    assert python(code).stdout == python(code, FXTL_DISABLE=1).stdout
