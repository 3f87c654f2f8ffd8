"""Tells a user's call from one that torch makes for itself."""

import sys
from types import FrameType

# Modules that only pass a call on.
_RELAYS = (
    "contextlib",
    "unittest.mock",
    "torch.utils._config_module",
    "fxtl_autopatch._patches",
    __name__,
)
# Torch's test cases open blocks around a user's tests.
_FIXTURES = ("torch.testing", "torch._dynamo.test", "torch._inductor.test")


def calling_module() -> str:
    """The nearest module on this thread's stack that does more than pass a call on."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        name = str(frame.f_globals.get("__name__"))
        if not name.startswith(_RELAYS):
            return name
        frame = frame.f_back
    return ""


def called_by_user() -> bool:
    name = calling_module()
    return name.partition(".")[0] not in ("torch", "functorch") or name.startswith(_FIXTURES)
