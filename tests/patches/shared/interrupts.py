"""Presses Ctrl-C at a chosen call into the package."""

import sys


def interrupt_at_call(limit, work, *, into, until=None, also_ignoring=()):
    """Run `work`, and raise at its call number `limit` into the modules whose names start with
    `into`. Counting stops at the function named `until`. Returns how many calls were counted."""
    calls = []

    def profile(frame, event, arg):
        if frame.f_code.co_name == until:
            sys.setprofile(None)
        elif event == "call" and frame.f_globals["__name__"].startswith(into):
            calls.append(None)
            if len(calls) == limit:
                raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        work()
    except (KeyboardInterrupt, *also_ignoring):
        pass
    sys.setprofile(None)
    return len(calls)
