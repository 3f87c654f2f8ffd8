"""Counts the Python calls in a seeded worker's training step on a GPU, and the package's share.

python tests/gpus.py benchmarks/gpu_calls.py

The stub's kernels take no time, so calls are counted in place of seconds. That needs Python 3.12,
whose `sys.monitoring` also sees autograd's threads.
"""

import json
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxtl_autopatch

HOME = os.path.dirname(fxtl_autopatch.__file__) + os.sep
STYLES: dict[str, Callable[[Any], Any]] = {
    "Eager": lambda block: block,
    "Each block compiled": torch.compile,
    "Each block compiled and checkpointed": lambda block: partial(
        checkpoint, torch.compile(block), use_reentrant=False
    ),
}


def count(work: Callable[[], None]) -> tuple[int, int]:
    files: list[str] = []
    tool, event = sys.monitoring.PROFILER_ID, sys.monitoring.events.PY_START
    sys.monitoring.use_tool_id(tool, "calls")
    sys.monitoring.register_callback(tool, event, lambda code, _: files.append(code.co_filename))
    sys.monitoring.set_events(tool, event)
    work()
    sys.monitoring.set_events(tool, 0)
    sys.monitoring.free_tool_id(tool)
    return sum(file.startswith(HOME) for file in files), len(files)


def calls_in_a_step(style: str, depth: int) -> tuple[int, int]:
    torch.manual_seed(0)
    model = nn.ModuleList(nn.Sequential(nn.Linear(64, 64), nn.Dropout()) for _ in range(depth))
    optimizer = torch.optim.AdamW(model.to("cuda:1").parameters())
    blocks = list(map(STYLES[style], model))

    def step() -> None:
        x = torch.ones(32, 64, device="cuda:1", requires_grad=True)
        for block in blocks:
            x = block(x)
        x.sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    step(), step()
    return count(step)


if __name__ == "__main__":
    with ThreadPoolExecutor(1) as pool:
        rows = {s: list(pool.map(partial(calls_in_a_step, s), (3, 100))) for s in STYLES}
    print(json.dumps(rows))
