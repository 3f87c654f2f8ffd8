"""The lock that lets its holder's helpers in."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from fxtl_autopatch._state.locks import Lock


def through(lock):
    with lock.mutex(), lock.held():
        return True


def test_helpers_get_in_and_others_do_not():
    lock, ask, answers = Lock(), threading.Event(), []

    def stranger():
        ask.wait(60)
        answers.append(lock.mutex().acquire(blocking=False))

    (other := threading.Thread(target=stranger)).start()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result(60)
        with lock.mutex(), lock.held():
            assert through(lock) and pool.submit(through, lock).result(60)
            ask.set()
            other.join(60)
    assert answers == [False]


def test_an_interrupt_at_any_call_leaves_it_free():
    lock, calls, errors = Lock(), [], []

    def run_until(limit):
        def profile(frame, event, arg):
            calls.append(None)
            if len(calls) >= limit and event == "call":
                raise KeyboardInterrupt

        calls.clear()
        sys.setprofile(profile)
        try:
            through(lock)
        except KeyboardInterrupt as error:
            errors.append(error)  # its traceback is kept, as in a notebook
        sys.setprofile(None)

    def is_free():
        return (mutex := lock.mutex()).acquire(blocking=False) and not mutex.release()

    run_until(10**9)
    with ThreadPoolExecutor(1) as pool:
        for limit in range(1, len(calls)):
            run_until(limit)
            errors[:-1] = []
            assert pool.submit(is_free).result(60)
    assert errors
