"""The same workers as threads of one process, or each in a process of its own.

python workers.py train 0 1    these ranks compile and train a model each, in this process
python workers.py sweep 0      this trial of examples/sweep.py, on the model in $MODEL
python workers.py lightning 0  this trial of examples/lightning_sweep.py
"""

import json
import os
import runpy
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
SWEEPS = {"sweep": EXAMPLES / "sweep.py", "lightning": EXAMPLES / "lightning_sweep.py"}
TIMED_STEPS = 1500


def train(rank: int) -> dict[str, Any]:
    import torch
    from torch import nn

    width, generator = 128 + 64 * rank, torch.Generator().manual_seed(rank)
    layers = [(nn.Linear(width, width), nn.LayerNorm(width), nn.GELU()) for _ in range(3)]
    model = nn.Sequential(*(layer for group in layers for layer in group))
    for parameter in model.parameters():
        parameter.data = torch.randn(parameter.shape, generator=generator) / 8
    inputs = torch.randn(128, width, generator=generator)
    compiled = torch.compile(model, dynamic=False)

    def step() -> float:
        (loss := compiled(inputs).square().mean()).backward()
        return loss.item()

    result, ready = step(), time.time()
    for _ in range(TIMED_STEPS * ("TIME_STEPS" in os.environ)):
        step()
    return {"result": result, "ready": ready, "end": time.time()}


def main(job: str, ranks: list[int]) -> None:
    import torch  # noqa: F401 (before the threads start, as a script would)

    def trial(rank: int) -> dict[str, Any]:
        if job == "lightning":
            result = sweep["train"](folder, rank, 0.01)[0]
        else:
            result = sweep["trial"](os.environ["MODEL"], 20, sweep["TRIALS"][rank])
        return {"result": result, "ready": time.time(), "end": time.time()}

    sweep = runpy.run_path(str(SWEEPS[job])) if job in SWEEPS else {}
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(ranks)) as pool:
        print("", json.dumps(list(pool.map(trial if sweep else train, ranks))), sep="\n")


def _megabytes(process: "subprocess.Popen[bytes]") -> float:
    """Its proportional set size, in which a page that two processes share counts half for each."""
    try:
        lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
    except OSError:
        return 0
    return sum(int(line.split()[1]) for line in lines if line.startswith("Pss:")) / 1024


def measure(job: str, groups: list[list[int]], environment: dict[str, str]) -> dict[str, Any]:
    """Start a process for each group of ranks."""
    start, peak = time.time(), 0.0
    commands = [[sys.executable, __file__, job, *map(str, ranks)] for ranks in groups]
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    running = [subprocess.Popen(command, env=environment, **pipes) for command in commands]
    while any(process.poll() is None for process in running):
        peak = max(peak, sum(map(_megabytes, running)))
        time.sleep(0.2)
    outputs = [process.communicate()[0].splitlines()[-1] for process in running]
    rows = [row for output in outputs for row in json.loads(output)]
    rates = [TIMED_STEPS / max(row["end"] - row["ready"], 1e-9) for row in rows]
    return {
        "seconds": max(row["ready"] for row in rows) - start,
        "megabytes": peak,
        "rate": sum(rates),
        "results": [row["result"] for row in rows],
    }


if __name__ == "__main__":
    main(sys.argv[1], list(map(int, sys.argv[2:])))
