"""What `FXTL_REPORT` prints when a process ends."""

import atexit
import functools
import json
import multiprocessing.util
import os
import sys

from . import report, settings


@functools.cache  # once in each process, for a child may run both kinds of handler
def _show(process: int) -> None:
    print(f"fxtl_autopatch[{process}]: {json.dumps(report.report(), indent=2)}", file=sys.stderr)


def _at_exit() -> None:
    _show(os.getpid())


def _in_child(_: object = None) -> None:
    """A child of multiprocessing may skip `atexit`, and forgets its parent's finalizers."""
    multiprocessing.util.Finalize(None, _at_exit, exitpriority=0)


@functools.cache
def register() -> None:
    atexit.register(_at_exit)
    _in_child()
    multiprocessing.util.register_after_fork(settings, _in_child)
