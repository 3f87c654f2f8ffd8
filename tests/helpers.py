"""Starts other interpreters. Nearly every test needs one, since patching is once per process."""

import json
import os
import subprocess
import sys
import textwrap
from importlib.metadata import version
from pathlib import Path

import pytest

from fxtl_autopatch._patches import PATCHES

ROOT = Path(__file__).resolve().parent.parent
TIMEOUT = 600
TORCH = tuple(map(int, version("torch").split(".")[:2]))
FOR_LIBRARIES = {name for name, patch in PATCHES.items() if patch.area == "libraries"}

needs_stand_in = pytest.mark.skipif(TORCH < (2, 6), reason="the stand-in device needs torch 2.6")
needs_transformers = pytest.mark.skipif(TORCH < (2, 6), reason="transformers needs torch 2.6")


def environment(**variables):
    inherited = {
        name: value
        for name, value in os.environ.items()
        # Without bytecode files, each import of torch takes several times as long.
        if not name.startswith("FXTL_") and name != "PYTHONDONTWRITEBYTECODE"
    }
    quiet = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1", "CXX": "g++"}
    return {**quiet, **inherited, **{name: str(value) for name, value in variables.items()}}


def run(*command, status=0, cwd=None, **variables):
    """Run a command, by default outside the checkout, and check its exit status."""
    done = subprocess.run(
        list(map(str, command)),
        env=environment(**variables),
        cwd=cwd or ROOT / "tests",
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
    )
    assert status is None or done.returncode == status, done.stdout + done.stderr
    return done


def python(code, *flags, interpreter=sys.executable, **options):
    return run(interpreter, *flags, "-c", textwrap.dedent(code), **options)


def cli(*arguments, interpreter=sys.executable, **options):
    return run(interpreter, "-m", "fxtl_autopatch", *arguments, **options)


def uv(*arguments, **options):
    return run(sys.executable, "-m", "uv", *arguments, UV_SYSTEM_CERTS=1, **options)


def last_json(done):
    return json.loads(done.stdout.splitlines()[-1])


# Passes only if a trace in one thread leaves a module in another thread alone.
PROBE = """
def probe():
    import threading, torch
    seen = []

    def traced(x):
        other = threading.Thread(target=lambda: seen.append(torch.nn.ReLU()(torch.ones(1))))
        other.start()
        other.join(60)
        return x

    torch.fx.symbolic_trace(traced)
    return len(seen) == 1
"""
