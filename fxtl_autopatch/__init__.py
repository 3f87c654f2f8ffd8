"""Makes PyTorch's tracing state thread-local. Installing the package is all it takes."""

# This file runs at the start of every Python process in the environment. It is the only one
# that does, and it imports nothing that the interpreter has not loaded already: `typing` alone
# would double the cost of `python -c pass`. Hence the quoted annotations and the late imports.
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    from ._errors import PatchError, PatchWarning, RaceWarning

__all__ = [
    "PatchError",
    "PatchWarning",
    "RaceWarning",
    "assert_active",
    "install",
    "report",
    "status",
]

_YES = ("1", "true", "yes", "y", "on")
_PADDING = " \t\r\n'\""
_WATCHED = (
    "torch",
    "transformers.",
    "diffusers.",
    "accelerate.",
    "peft.",
    "triton.",
    "lightning.",
    "lightning_fabric.",
    "pytorch_lightning.",
)
# These matter only in a process that has torch.
_THREAD_POOLS = ("concurrent.futures.thread", "multiprocessing.pool", "asyncio", "anyio.to_thread")
_INSTRUMENTING = ("typeguard", "jaxtyping", "_pytest")
_pth_ran = False


class _Finder:
    """Hands torch's imports to the hook, and lets all others by."""

    @staticmethod
    def find_spec(
        name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        is_watched = name.startswith(_WATCHED) or (name in _THREAD_POOLS and "torch" in sys.modules)
        # An import from elsewhere matters only if a finder ahead of us may be hiding torch.
        if sys.meta_path[0] is not _Finder and (is_watched or "torch" in sys.modules):
            _step_ahead()
        if not is_watched:
            return None
        from ._runtime import hook

        return hook.find_spec(name, path, target)


def _step_ahead() -> None:
    """These tools put their finders first and do not pass on what they claim. We do pass on, so
    stepping in front takes nothing from them. Any other finder keeps its place."""
    finders = sys.meta_path
    place = finders.index(_Finder) if _Finder in finders else 0
    while place and type(finders[place - 1]).__module__.startswith(_INSTRUMENTING):
        finders[place - 1 : place + 1] = _Finder, finders[place - 1]
        place -= 1


def _switched_off() -> bool:
    return os.environ.get("FXTL_DISABLE", "").strip(_PADDING).lower() in (*_YES, "all")


def install() -> None:
    """Patch torch: what is imported already, now, and the rest as it is imported.

    The `.pth` file does this for you. Call it where Python reads no `.pth`, before starting
    threads. Further calls do no harm. It does nothing under `FXTL_DISABLE=1`.
    """
    if _switched_off():
        return
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    if "torch" in sys.modules:
        from ._runtime.hook import after_torch

        after_torch()


def _from_pth() -> None:
    global _pth_ran
    _pth_ran = True
    install()


def status() -> "dict[str, dict[str, str]]":
    """Map each patch's name to its `state`, the `reason` for it, and what it `prevents`.

    The state is "applied", "not_needed", "disabled", "failed", or "pending" while the patch's
    part of torch has not been imported. A patch to another library is "stands_aside" if that
    library's code does not fit. Opt-in patches are listed only if they are turned on. This call
    does not import torch.
    """
    from ._runtime import report

    return report.status()


def report() -> "dict[str, Any]":
    """The prevented events that patches have counted, and the races that were seen.

    The result can be written as JSON. This call does not import torch.
    """
    from ._runtime import report

    return report.report()


def assert_active(*patches: str) -> None:
    """Import every part of torch that is patched, and raise PatchError unless all went well.

    Each patch that is named must also be turned on, as in `assert_active("thread_seeds")`.
    """
    from ._runtime import report

    report.assert_active(*patches)


def __getattr__(name: str) -> object:
    if name in ("PatchError", "PatchWarning", "RaceWarning"):
        from . import _errors

        return getattr(_errors, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
