"""A race for the first imports of torch's compiler. It needs an interpreter of its own."""

import importlib
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import FrameType

TIMEOUT = 90
# Where the second thread enters the cycle of imports. From 3.15 Python locks a package before its
# modules, which leaves the cycle between Dynamo and Inductor.
ELSEWHERE = (
    "torch._dynamo.utils" if sys.version_info < (3, 15) else "torch._inductor.test_operators"
)


def main() -> None:
    importlib.import_module("torch")
    begun, stuck = threading.Event(), threading.Event()

    def pause_inside_dynamo(frame: FrameType, event: str, argument: object) -> None:
        if frame.f_globals.get("__name__") == "torch._dynamo":
            sys.setprofile(None)
            begun.set()
            stuck.wait(TIMEOUT)

    def tell_when_waiting(frame: FrameType, event: str, argument: object) -> None:
        if frame.f_code.co_name == "has_deadlock":  # importlib asks this just before it waits
            sys.setprofile(None)
            stuck.set()

    def first() -> None:
        sys.setprofile(pause_inside_dynamo)
        importlib.import_module("torch._dynamo")

    def second() -> None:
        begun.wait(TIMEOUT)
        sys.setprofile(tell_when_waiting)
        try:
            importlib.import_module(ELSEWHERE)
        finally:
            stuck.set()

    with ThreadPoolExecutor(2) as pool:
        for future in [pool.submit(first), pool.submit(second)]:
            future.result(TIMEOUT)


if __name__ == "__main__":
    main()
