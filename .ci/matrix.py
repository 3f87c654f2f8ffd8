"""Runs the tests on several versions of torch, each in an environment of its own.

    python3 .ci/matrix.py                  every version, and rewrite docs/versions.md
    python3 .ci/matrix.py 2.8 2.13         just these
    python3 .ci/matrix.py 2.13 --long      the soak, the generated programs and their kin
    python3 .ci/matrix.py 2.13 -- -k hook  with arguments for pytest

Environments are kept in ~/.cache/fxtl-autopatch, or in $FXTL_ENVIRONMENTS.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import version_table
from environments import BUILDS, ROOT, older_libraries, prepare

WITH_CUDA = ("2.11", "2.16")  # on these, a GPU test that cannot run is a failure
MAIN = "2.13"  # of several versions, this one alone runs the tests that are marked `once`
_preparing = threading.Lock()  # installers share their caches


def test(
    version: str, arguments: list[str], folder: Path, *, live: bool, choice: list[str]
) -> bool:
    with _preparing:
        python = prepare(version)
        older = {"OLDER_LIBRARIES": str(older_libraries(python))} if version == MAIN else {}
    # Not `python -m pytest`, which would import the checkout instead of the installed wheel.
    pytest = [python.with_name("pytest"), "-q", f"--basetemp={folder / version}"]
    commands = [[*pytest, *choice, *arguments]]
    if not arguments and "long" not in choice:
        commands.append([python, ROOT / ".ci" / "audit_globals.py"])
    env = {**os.environ, **older, "MATRIX_RESULTS": str(folder / f"{version}.json")}
    if version in WITH_CUDA:
        env["GPU_TESTS_MUST_RUN"] = "1"
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    pipe = {} if live else {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    runs = [subprocess.run(c, cwd=ROOT, env=env, text=True, check=False, **pipe) for c in commands]  # type: ignore[call-overload]
    passed = not any(run.returncode for run in runs)
    output = "".join(run.stdout or "" for run in runs)
    print(f"{output}=== torch {version}: {'passed' if passed else 'FAILED'}", flush=True)
    return passed


def main(argv: list[str]) -> int:
    split = argv.index("--") if "--" in argv else len(argv)
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("versions", nargs="*", metavar="VERSION", help=", ".join(BUILDS))
    parser.add_argument("--jobs", type=int, default=2, help="versions, or tests, to run at once")
    parser.add_argument("--long", action="store_true", help="run the tests that are marked long")
    options, arguments = parser.parse_args(argv[:split]), argv[split + 1 :]
    if unknown := [version for version in options.versions if version not in BUILDS]:
        parser.error(f"no environment for torch {', '.join(unknown)}; add it to environments.py")
    versions = options.versions or list(BUILDS)

    def choice(version: str) -> list[str]:
        marks = "not long" if len(versions) == 1 or version == MAIN else "not long and not once"
        # With one version, its tests are what runs side by side.
        in_parallel = [f"--numprocesses={options.jobs}", "--dist=loadgroup"] * (len(versions) == 1)
        return ["-m", "long" if options.long else marks, *in_parallel]

    live = min(len(versions), options.jobs) == 1
    with tempfile.TemporaryDirectory() as temporary, ThreadPoolExecutor(options.jobs) as pool:
        folder = Path(temporary)
        passed = list(
            pool.map(lambda v: test(v, arguments, folder, live=live, choice=choice(v)), versions)
        )
        files = [folder / f"{version}.json" for version in BUILDS]
        if all(map(Path.exists, files)) and not options.long:
            columns = [json.loads(file.read_text()) for file in files]
            races = columns[0]["races"]
            if idle := [n for n in races if all(c["races"][n] != "fault" for c in columns)]:
                print(f"stock PyTorch passes these races on every version: {', '.join(idle)}")
                return 1
            table = version_table.render(columns)
            (ROOT / "docs" / "versions.md").write_text(table, encoding="utf-8")
    if failed := [version for version, ok in zip(versions, passed, strict=True) if not ok]:
        print(f"failed on torch {', '.join(failed)}")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
