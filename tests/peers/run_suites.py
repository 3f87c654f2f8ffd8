"""Runs other projects' own tests on stock and patched, and lists those that only stock passes.

    python tests/peers/run_suites.py anyio python accelerate peft [--busy]
    python tests/peers/run_suites.py torch      with conda-forge's torch 2.6, which ships its tests

A library's tests come from the source package of the version that is installed. They are kept in a
temporary folder, and what they need is installed there too. The suite `python` needs a Python that
ships its `test` package, which conda's does not.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

HERE = Path(__file__).resolve().parent
TOOLS = "pytest-timeout pytest-mock parameterized trustme psutil expecttest hypothesis"
SUITES = {
    "anyio": "tests/test_to_thread.py tests/test_from_thread.py",
    "python": "--pyargs test.test_threading_local test.test_random test.test_asyncio.test_threads"
    " test.test_asyncio.test_futures test.test_threading::ThreadTests",
    "accelerate": "tests/test_accelerator.py tests/test_data_loader.py tests/test_optimizer.py"
    " tests/test_state_checkpointing.py tests/test_big_modeling.py tests/test_modeling_utils.py",
    "peft": "tests/test_low_level_api.py tests/test_custom_models.py::TestMixedAdapterBatches",
    "torch": "--noconftest test_stateless.py nn/test_pruning.py nn/test_parametrization.py"
    " test_utils.py::TestCheckpoint test_fx.py::TestFX export/test_export.py::TestExport"
    " functorch/test_eager_transforms.py::TestMakeFunctional dynamo/test_modules.py",
}


def output(*command):
    return subprocess.run(
        list(map(str, command)), check=True, text=True, stdout=subprocess.PIPE
    ).stdout


def pip(*arguments):
    output(sys.executable, "-m", "pip", "--quiet", *arguments)


def fetch(suite, folder):
    """The folder in which to run that suite."""
    if suite == "python":
        return folder
    if suite == "torch":
        cache = json.loads(output("micromamba", "info", "--json"))["package cache"][0]
        return shutil.copytree(
            next(Path(cache).glob("**/pytorch-2.6.0*/info/test/test")), folder / suite
        )
    pip("download", "--no-deps", "--no-binary", suite, "-d", folder, f"{suite}=={version(suite)}")
    with tarfile.open(next(folder.glob(f"{suite}-*.tar.gz"))) as archive:
        archive.extractall(folder, filter="data")
    source = folder / f"{suite}-{version(suite)}"
    if suite == "peft":  # its source package leaves this out
        (source / "tests/__init__.py").touch()
    return source


def passed(suite, where, variables):
    options = "-p beside_threads -p no:cacheprovider -o addopts= -o timeout=60 -q -rA --tb=short"
    command = [sys.executable, "-m", "pytest", *f"{options} {SUITES[suite]}".split()]
    done = subprocess.run(
        command, cwd=where, env=variables, text=True, capture_output=True, timeout=3600
    )
    return set(re.findall(r"^PASSED (\S*::.*)$", done.stdout, re.MULTILINE))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suites", nargs="+", choices=SUITES)
    parser.add_argument("--busy", action="store_true", help="the other thread has used torch")
    args = parser.parse_args()
    failed = False
    with tempfile.TemporaryDirectory() as temporary, ThreadPoolExecutor(2) as pool:
        folder = Path(temporary)
        pip(
            "install",
            "--target",
            folder / "tools",
            *TOOLS.split(),
            *["datasets"] * ("peft" in args.suites),
        )
        # The tools come last on the path, so that they hide nothing that is installed.
        (folder / "sitecustomize.py").write_text(
            f"import sys; sys.path.append({str(folder / 'tools')!r})"
        )
        path = os.pathsep.join(map(str, (HERE, HERE.parent, folder)))
        common = os.environ | {
            "PYTHONPATH": path,
            "HF_HUB_OFFLINE": "1",
            "PEERS_BUSY": "1" * args.busy,
        }
        for suite in args.suites:
            where = fetch(suite, folder)
            runs = [
                pool.submit(passed, suite, where, common | {"FXTL_DISABLE": off})
                for off in ("1", "")
            ]
            stock, lost = runs[0].result(), runs[0].result() - runs[1].result()
            if lost:  # some of these tests depend on timing, and the two runs shared the cores
                lost -= passed(suite, where, common | {"FXTL_DISABLE": ""})
            print(*(f"LOST {test}\n" for test in sorted(lost)), end="", sep="")
            print(f"{suite}: {len(lost)} lost of the {len(stock)} that stock passes", flush=True)
            failed |= bool(lost) or not stock
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
