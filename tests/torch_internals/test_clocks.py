"""Telling whether another thread has run."""

from helpers import python


def test_idle_busy_and_housekeeping_threads():
    code = """
        import multiprocessing, threading
        from fxtl_autopatch._activity import Activity

        queue = multiprocessing.Queue()
        queue.put(None)  # starts its feeder thread
        print(threading.active_count(), Activity().any_threads())

        go, went = threading.Event(), threading.Event()
        threading.Thread(target=lambda: go.wait(60) and went.set()).start()
        # The thread is idle once it has got as far as its wait.
        print(any(Activity().alone() for _ in range(100_000)))
        others = Activity()
        go.set()
        print(went.wait(60), others.alone())
    """
    assert python(code).stdout.split() == ["2", "False", "True", "True", "False"]


def test_no_collection_starts_while_other_threads_are_looked_at():
    code = """
        import gc, sys, threading
        from fxtl_autopatch._threads import top_frames

        done, making = threading.Event(), []
        threading.Thread(target=done.wait, args=(60,)).start()
        sys.addaudithook(lambda name, _: "current_frames" in name and making.append(gc.isenabled()))
        for switch in (gc.enable, gc.disable):
            switch()
            print(len(top_frames()), gc.isenabled())
        done.set()
        print(any(making) and sys.version_info[:2] == (3, 11))
    """
    assert python(code).stdout.split() == ["2", "True", "2", "False", "False"]


def test_looking_at_threads_keeps_no_frame_alive():
    code = """
        import gc, weakref
        from fxtl_autopatch._activity import Activity
        from fxtl_autopatch._threads import only_thread

        def caller(look):
            local = set()
            look()
            return weakref.ref(local)

        gc.disable()
        print(caller(only_thread)(), caller(Activity().alone)())
    """
    assert python(code).stdout.split() == ["None", "None"]
