"""A first compile fails in a script that has started its training threads and returned.

Once the main thread has returned, `concurrent.futures` cannot be imported, for it registers exit
handlers, and its pools take no work. Now the compiler can still be imported then, and Inductor
builds its kernels in the compiling thread.
"""

import importlib
import threading
from concurrent.futures import Future
from contextlib import nullcontext
from functools import partial
from typing import Any

from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state import shared_changes

PATCH = Patch("compiles failing once the main thread has returned", needs=())


def _main_thread_has_returned() -> bool:
    return bool(getattr(threading, "_SHUTTING_DOWN", False))


def _import_pools() -> None:
    no_handlers = partial(shared_changes.assignment, threading, "_register_atexit", lambda *_: None)
    with (
        shared_changes.holding(__name__, no_handlers)
        if _main_thread_has_returned()
        else nullcontext()
    ):
        for kind in ("thread", "process"):
            importlib.import_module(f"concurrent.futures.{kind}")


@PATCH.step("torch._dynamo.config", "torch._inductor")
def imports(target: Target) -> None:
    target.change(_import_pools, lambda: None)
    when = "does nothing while the pools are imported after the main thread has returned"
    target.declare("threading._register_atexit", when)


def _run_here(function: Any, /, *args: Any, **kwargs: Any) -> "Future[Any]":
    future: Future[Any] = Future()
    try:
        future.set_result(function(*args, **kwargs))
    except Exception as error:
        future.set_exception(error)
    return future


@PATCH.step("torch._inductor.async_compile", "torch._inductor.select_algorithm")
def pools(target: Target) -> None:
    def outlasting_main(stock: Any) -> type:
        def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
            # By this name its workers are known to run none of the program's code.
            stock.__init__(self, *args, **{"thread_name_prefix": "Inductor"} | kwargs)

        def submit(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            try:
                if not _main_thread_has_returned():
                    return stock.submit(self, *args, **kwargs)
            except RuntimeError:
                if not _main_thread_has_returned():
                    raise
            return _run_here(*args, **kwargs)

        return type(stock.__name__, (stock,), {"__init__": __init__, "submit": submit})

    target.replace("ThreadPoolExecutor", outlasting_main)
