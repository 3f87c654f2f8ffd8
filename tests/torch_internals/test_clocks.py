"""The queue that gives up on an idle holder."""

import threading

from fxtl_autopatch._torch import compile_locks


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
