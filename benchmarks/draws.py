"""The seconds that the smallest draw takes.

python draws.py alone | idle | worker
"""

import json
import sys
import threading
import timeit
from concurrent.futures import ThreadPoolExecutor

import torch


def measure() -> float:
    torch.manual_seed(0)
    return min(timeit.repeat(lambda: torch.rand(1), number=5000, repeat=20)) / 5000


if __name__ == "__main__":
    if sys.argv[1] == "idle":
        torch.manual_seed(0)
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    with ThreadPoolExecutor(1) as pool:
        print(json.dumps(pool.submit(measure).result() if sys.argv[1] == "worker" else measure()))
