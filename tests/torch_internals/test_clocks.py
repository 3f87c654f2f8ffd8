"""Telling whether another thread has run, and the queue that gives up on an idle holder."""

import sys
import threading

import pytest
from helpers import python

from fxtl_autopatch._torch import compile_locks


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the clocks")
def test_idle_busy_and_housekeeping_threads():
    code = """
        import multiprocessing, threading
        from fxtl_autopatch._torch.clocks import Stopwatch

        watch, queue = Stopwatch(), multiprocessing.Queue()
        queue.put(None)  # starts its feeder thread
        print(threading.active_count(), watch.others_ran())

        go, went = threading.Event(), threading.Event()
        work = lambda: (go.wait(60), went.set(), threading.Event().wait(60))
        threading.Thread(target=work, daemon=True).start()
        # The thread is idle once it has got as far as its wait.
        print(all(Stopwatch().others_ran() for _ in range(100_000)))
        watch = Stopwatch()
        go.set()
        print(went.wait(60), watch.others_ran())
    """
    assert python(code).stdout.split() == ["2", "False", "False", "True", "True"]


def test_a_holder_that_waits_for_the_next_in_line_is_no_deadlock(monkeypatch):
    monkeypatch.setattr(compile_locks, "PATIENCE", 0.2)
    queue, done = compile_locks.Queue(), threading.Event()

    def helper():
        with queue.turn():
            done.set()

    with queue.turn():
        threading.Thread(target=helper, daemon=True).start()
        assert done.wait(60)
    assert queue.meetings == 1
