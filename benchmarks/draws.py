"""The seconds that a draw takes, and a small training step with dropout.

python draws.py alone | idle | worker
"""

import json
import sys
import threading
import timeit
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn


def measure() -> dict[str, float]:
    torch.manual_seed(0)
    layers = [(nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.1)) for _ in range(3)]
    model, x = nn.Sequential(*(layer for group in layers for layer in group)), torch.ones(32, 64)
    works = {
        "rand": (lambda: torch.rand(1), 5000),
        "step": (lambda: model(x).sum().backward(), 100),
    }
    return {
        name: min(timeit.repeat(work, number=times, repeat=20)) / times
        for name, (work, times) in works.items()
    }


if __name__ == "__main__":
    if sys.argv[1] == "idle":
        torch.manual_seed(0)
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    with ThreadPoolExecutor(1) as pool:
        print(json.dumps(pool.submit(measure).result() if sys.argv[1] == "worker" else measure()))
