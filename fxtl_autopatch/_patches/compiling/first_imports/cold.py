"""A race for the first imports of torch's compiler. It needs an interpreter of its own."""

import importlib
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import FrameType

TIMEOUT = 90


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
            importlib.import_module("torch._dynamo.utils")
        finally:
            stuck.set()

    with ThreadPoolExecutor(2) as pool:
        for future in [pool.submit(first), pool.submit(second)]:
            future.result(TIMEOUT)


if __name__ == "__main__":
    main()
