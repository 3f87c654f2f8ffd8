"""One column of the overhead table, stock or patched as the environment has it.

overhead.py instructions    (under `instructions.counted`)
overhead.py memory
"""

import gc
import json
import os
import resource
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from instructions import so_far


def first_compile() -> None:
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
    torch.compile(model, backend="aot_eager")(torch.ones(2, 8)).sum().backward()


def peak_kilobytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def once(work: Callable[[], object]) -> int:
    before = so_far()
    work()
    return so_far() - before


def each(work: Callable[[], object], times: int = 2000) -> float:
    def repeat(times: int) -> None:
        for _ in range(times):
            work()

    repeat(max(1, times // 10))
    # What reading the counter costs is in both terms.
    return (once(lambda: repeat(times)) - once(lambda: None)) / times


@contextmanager
def a_trace_running() -> Iterator[None]:
    import torch

    inside, done = threading.Event(), threading.Event()

    def traced(x: Any) -> Any:
        inside.set()
        done.wait()
        return x

    thread = threading.Thread(target=torch.fx.symbolic_trace, args=(traced,))
    thread.start()
    inside.wait()
    try:
        yield
    finally:
        done.set()
        thread.join()


def calls() -> Iterator[tuple[str, float]]:
    import torch

    x, linear = torch.ones(2, 8), torch.nn.Linear(8, 8)
    compiled = torch.compile(lambda t: t + 1, backend="eager")
    training = torch.compile(lambda t: t.sin().sum(), backend="aot_eager", dynamic=False)
    leaf = x.clone().requires_grad_()
    yield "warm call", each(lambda: compiled(x))
    yield "warm step", each(lambda: training(leaf).backward(), 500)
    deep = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(100)))
    deep = torch.compile(deep.requires_grad_(False), backend="eager")
    yield "warm model", each(lambda: deep(x), 20)
    yield "module call", each(lambda: linear(x))
    yield "parameter", each(lambda: linear.weight)
    # Stock PyTorch cannot make this call during a trace, so its figure is with no trace.
    if os.environ.get("FXTL_DISABLE"):
        yield "bystander", each(lambda: linear(x))
    else:
        with a_trace_running():
            yield "bystander", each(lambda: linear(x))


def traces(layers: int) -> Iterator[tuple[str, float]]:
    import torch
    from torch.fx.experimental.proxy_tensor import make_fx

    x = torch.ones(2, 8)
    for name, trace, layer in (
        ("symbolic_trace", torch.fx.symbolic_trace, partial(torch.nn.Linear, 8, 8)),
        # make_fx is quadratic in the number of parameters, which would drown out our share.
        ("make_fx", lambda module: make_fx(lambda t: module(t))(x), torch.nn.Tanh),
    ):
        model = torch.nn.Sequential(*(layer() for _ in range(layers)))
        trace(model[:2])
        yield f"{name} {layers}", once(partial(trace, model))


def beside_idle_threads() -> int:
    import torch

    x, done = torch.ones(2, 8), threading.Event()
    threading.stack_size(256 * 1024)
    for _ in range(1000):
        threading.Thread(target=done.wait, daemon=True).start()
    return once(lambda: torch.compile(lambda t: t.cos() * 2, backend="aot_eager")(x))


def instructions() -> Iterator[tuple[str, float]]:
    yield "import torch", once(lambda: __import__("torch"))
    yield "first compile", once(first_compile)
    # A full collection costs as much as a small trace, and falls on either side by chance.
    gc.disable()
    yield from calls()
    yield from traces(100)
    yield from traces(1000)
    yield "idle threads", beside_idle_threads()


def memory() -> Iterator[tuple[str, float]]:
    __import__("torch")
    yield "import torch", peak_kilobytes()
    first_compile()
    yield "first compile", peak_kilobytes()


if __name__ == "__main__":
    print(json.dumps(dict({"instructions": instructions, "memory": memory}[sys.argv[1]]())))
