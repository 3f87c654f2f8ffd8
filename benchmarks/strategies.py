"""One run of the drafter example under one way of coping with threads.

strategies.py reference FILE    train in one thread, and save the results
strategies.py STRATEGY FILE     train in four, and compare
"""

import json
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "examples"))
import drafter_training as job

# Wide enough that kernels, which release the GIL, take most of a step.
JOB = ["--tiny", "--width", "512", "--batch", "4", "--steps", "16", "--lengths", "64", "96", "128"]

AroundStep = Callable[[], AbstractContextManager[object]]


def first_step_lock() -> AroundStep:
    lock, seen = threading.Lock(), threading.local()

    @contextmanager
    def around() -> Iterator[None]:
        with nullcontext() if vars(seen) else lock:
            seen.started = True
            yield

    return around


def every_step_lock() -> AroundStep:
    lock = threading.Lock()
    return lambda: lock


def no_nested_error() -> AroundStep:
    torch._dynamo.config.error_on_nested_fx_trace = False
    # Newer versions keep an assignment to the thread that made it.
    return lambda: nullcontext(setattr(torch._dynamo.config, "error_on_nested_fx_trace", False))


def wrapper_module() -> AroundStep:
    real, own = torch.fx._symbolic_trace, threading.local()

    class Wrapper(ModuleType):
        _is_fx_tracing_flag = property(
            lambda self: getattr(own, "flag", False), lambda self, flag: setattr(own, "flag", flag)
        )

        def __getattr__(self, name: str) -> Any:
            return getattr(real, name)

    torch.fx._symbolic_trace = sys.modules[real.__name__] = Wrapper(real.__name__)
    return nullcontext


STRATEGIES: dict[str, Callable[[], AroundStep]] = {
    "stock torch": lambda: nullcontext,
    "first-step lock": first_step_lock,
    "every-step lock": every_step_lock,
    "error_on_nested_fx_trace=False": no_nested_error,
    "wrapper module": wrapper_module,
    "fxtl_autopatch": lambda: nullcontext,
}


def main(strategy: str, file: str) -> dict[str, Any]:
    args = job.parse(JOB)
    if strategy == "reference":
        torch.save(job.train(args, threaded=False).steps, file)
        return {}
    run = job.train(args, threaded=True, around_step=STRATEGIES[strategy]())
    # The last length arrives half way through, so the last third is free of compiles.
    timed = job.DRAFTERS * args.steps // 3
    ends = sorted(run.finished)
    return {
        "crashed": bool(run.errors),
        "wrong": run.wrong_steps(job.Run(steps=torch.load(file))),
        "eager": max(0, run.eager_calls),
        "steps": len(run.steps) / (job.DRAFTERS * args.steps),
        "rate": None if run.errors else timed / (ends[-1] - ends[-1 - timed]),
    }


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
