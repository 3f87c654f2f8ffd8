"""Threads that serve, idle or keep busy beside a scenario."""

import sys
import threading
from queue import SimpleQueue

from torch import nn

from fxtl_autopatch._patches.libraries.peft_requests.race import own
from fxtl_autopatch._races.harness import TIMEOUT, Gate, Worker, start


def idle_thread():
    threading.Thread(target=threading.Event().wait, args=(TIMEOUT,), daemon=True).start()


def at_own_gate(function):
    def make(gate):
        def run():
            own.gate = gate
            return function()

        return run

    return make


def busy_thread():
    """It has used torch, and has not finished."""
    gate = Gate()
    start(lambda: (nn.Linear(1, 1), gate.stop()), gate)


def python_calls(work):
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    try:
        work()
    finally:
        sys.setprofile(None)
    return len(calls)


def server(answer):
    orders, answers = SimpleQueue(), SimpleQueue()
    Worker(lambda: [answers.put(answer()) for _ in iter(orders.get, None)])
    return lambda: (orders.put(True), answers.get(timeout=TIMEOUT))[1]


def server_that_began_with(first, answer):
    """Returns a function that asks a thread, which is nobody's helper, for `answer()`."""
    orders, answers = SimpleQueue(), SimpleQueue()

    def serve():
        answers.put(first())
        while orders.get(timeout=TIMEOUT):
            answers.put(answer())

    Worker(serve)
    answers.get(timeout=TIMEOUT)
    return lambda: (orders.put(True), answers.get(timeout=TIMEOUT))[1]


def until_all_wait():
    """No event can say that a thread has got from its last signal into its wait."""
    for _ in range(100 * TIMEOUT):
        frames = sys._current_frames()
        del frames[threading.get_ident()]
        if {frame.f_code.co_name for frame in frames.values()} <= {"wait", "_worker"}:
            return
        threading.Event().wait(0.01)
