"""CUDA graphs and DataParallel beside other threads, through torch's real CUDA code."""

import sys

import pytest
import test_gpus
from helpers import python, run

HERE, on_gpus = test_gpus.HERE, test_gpus.on_gpus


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
