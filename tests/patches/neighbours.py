"""The kinds of company in which a right program must give what it gives alone."""

import inspect
import threading

import torch

from fxtl_autopatch._races.harness import TIMEOUT, Worker, wait


class Exporter(threading.Thread):
    """A kind of thread that the package has never heard of."""

    def __init__(self, first):
        super().__init__(daemon=True)
        self.first, self.settled = first, threading.Event()
        self.start()
        wait(self.settled)

    def run(self):
        self.first()
        self.settled.set()
        threading.Event().wait()


def in_an_unjoined_thread(function):
    """Waits for its end past the package's wrapper, as a program that polls would."""
    worker = Worker(function)
    inspect.unwrap(threading.Thread.join)(worker, TIMEOUT)
    if worker.error:
        raise worker.error
    return worker.value


def use_torch():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        torch.nn.Linear(1, 1)(torch.rand(1))


SETTINGS = {
    "@idle": lambda run: (Exporter(int), run())[1],
    "@inside": lambda run: Worker(run).result(),
    "@busy": lambda run: (Exporter(use_torch), run())[1],
}
