"""CUDA graphs and DataParallel beside other threads, through torch's real CUDA code."""

import os
import re
import sys

import pytest
import test_gpus
from helpers import environment, python, run

from fxtl_autopatch import _races

HERE, on_gpus = test_gpus.HERE, test_gpus.on_gpus
FILES = HERE / "graphs.py", HERE.parents[1] / "fxtl_autopatch/_races/graphs_on_device.py"
NAMES = re.findall(r"^@scenario.*\ndef (\w+)", "".join(f.read_text() for f in FILES), re.MULTILINE)


@pytest.mark.parametrize("name", NAMES)
def test_race(on_gpus, name):
    path = os.pathsep.join(map(str, (HERE, HERE.parent)))

    def race(disable):
        variables = environment(PYTHONPATH=path, FXTL_DISABLE=disable, **on_gpus)
        return _races.run_on_device(name, "cuda", "+graphs", environment=variables)

    patched = race("")
    assert patched["result"] == "ok", patched.get("traceback", patched["detail"])
    stock, fault = race("1"), patched["fault"]
    assert stock["result"] == ("fault" if fault else "ok"), stock["detail"]
    assert re.search(fault, stock["detail"])


@pytest.mark.parametrize("count", [1, 3])
def test_free_running_threads(on_gpus, count):
    done = run(sys.executable, HERE / "free_running.py", count, 10, **on_gpus)
    assert done.stdout == "160 captures in 10 runs\n"


def test_the_edits_for_cuda_fit_a_build_without_it():
    """Most of the supported versions are tested only in such builds."""
    code = """
        import importlib, torch, fxtl_autopatch
        from unittest import mock
        from fxtl_autopatch._patches.gpu import cuda_captures, cuda_graphs
        from fxtl_autopatch._rewrite.source import Source
        from fxtl_autopatch._rewrite.target import Target
        from fxtl_autopatch._runtime.apply import _torch_version

        steps = [("torch.cuda.graphs", cuda_graphs.capture_stream)]
        steps += cuda_captures.PATCH.steps.items()
        with mock.patch.object(torch._C, "_has_cuda", True):
            for name, step in steps:
                if _torch_version() >= cuda_captures.PATCH.lifetimes.get(name, [(2, 4)])[0]:
                    step(target := Target(Source(importlib.import_module(name)), _torch_version()))
                    assert target.edits
    """
    python(code, FXTL_DISABLE="1")
