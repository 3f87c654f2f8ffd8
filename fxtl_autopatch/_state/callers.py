"""Tells the program's own call from one that torch or a library makes for itself.

The two are the very same call of one public function, such as `config.patch`, but only the
program's is meant to reach its helpers. Torch makes its own from hundreds of places, so there is
nowhere to record which kind is under way. That is why this module looks at the stack.
"""

import sys
from types import FrameType

# Modules that only pass a call on.
_RELAYS = ("contextlib", "unittest.mock", "torch.utils._config_module", "fxtl_autopatch._")
# Modules of this package that are programs like a user's. The harness of the races lists them.
programs: set[str] = set()
# Torch's test cases open blocks around a user's tests.
_FIXTURES = ("torch.testing", "torch._dynamo.test", "torch._inductor.test")


def _first_frame_outside(
    prefixes: tuple[str, ...], exactly: tuple[str, ...] = ()
) -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        name = str(frame.f_globals.get("__name__"))
        if name in programs or not (name.startswith(prefixes) or name in exactly):
            break
        frame = frame.f_back
    return frame


def calling_module(*relays: str, exactly: tuple[str, ...] = ()) -> str:
    """The nearest module on this thread's stack that does more than pass a call on."""
    frame = _first_frame_outside(_RELAYS + relays, exactly)
    return str(frame.f_globals.get("__name__")) if frame else ""


def users_line(*libraries: str) -> str:
    frame = _first_frame_outside((*_RELAYS, "torch.", *libraries))
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "an unknown place"


def called_by_user(*relays: str, exactly: tuple[str, ...] = ()) -> bool:
    name = calling_module(*relays, exactly=exactly)
    return name.partition(".")[0] not in ("torch", "functorch") or name.startswith(_FIXTURES)
