"""A first compile after the main thread has returned. It needs an interpreter of its own."""

import importlib
import os
import sys
import threading

import torch


def compile_late() -> None:
    threading.main_thread().join(90)
    try:
        torch.compile(lambda t: t.sin(), backend="aot_eager")(torch.ones(2))
        importlib.import_module("torch._inductor.config").compile_threads = 2  # type: ignore[attr-defined]
        importlib.import_module("torch._inductor.async_compile").AsyncCompile.submit(int).result(90)
    except Exception as error:
        print(*str(error).split(), file=sys.stderr, flush=True)
        os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=compile_late).start()
