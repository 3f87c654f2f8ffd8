"""Deterministic races on real torch, run by `fxtl-autopatch check` and by the tests."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from typing import IO

AREAS = ("tracing", "compiling", "switches", "exporting", "limits")
TAG = "scenario: "  # marks the lines of results, for torch may print too


def run(
    *arguments: str, environment: Mapping[str, str], errors: IO[str] | int
) -> Iterator[dict[str, str]]:
    """Run scenarios in another interpreter, and yield each result as it comes."""
    command = [sys.executable, "-m", __name__, *arguments]
    env = {**os.environ, "TORCHINDUCTOR_COMPILE_THREADS": "1", **environment}
    with subprocess.Popen(
        command, env=env, stdout=subprocess.PIPE, stderr=errors, text=True
    ) as process:
        for line in process.stdout or ():
            if line.startswith(TAG):
                yield json.loads(line.removeprefix(TAG))
