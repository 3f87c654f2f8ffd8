"""Lightning trainers that overlap crash in their progress bars, and leave `sys.stdout` redirected.

The default bar takes over rich's one console, which can show one live display. Now a bar that
starts while another thread's has that console gets a console of its own. It prints its last state
when it ends, since two live displays would overwrite each other on one terminal.
"""

import importlib
import weakref
from typing import Any

from fxtl_autopatch._patches.libraries._lightning import in_trainer
from fxtl_autopatch._rewrite.edits import substitute, surround, wrap_body
from fxtl_autopatch._rewrite.patch import Patch
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state import shared_changes
from fxtl_autopatch._state.jobs import Job
from fxtl_autopatch._state.threads import current_job

PATCH = Patch("Lightning trainers crashing in their progress bars", needs=(), counts=True)

# The bars that are running on rich's own console. All but one are nested in one thread.
_on_the_console: "weakref.WeakKeyDictionary[Any, Job]" = weakref.WeakKeyDictionary()
_UNLESS_TAKEN = """
if (_fxtl_console := _fxtl_own_console(self, self._console_kwargs)) is None:
    BODY
"""


def _own_console(bar: Any, options: dict[str, Any]) -> Any:
    """None if this bar can have rich's own."""
    with shared_changes.lock:
        jobs, own = _on_the_console.values(), current_job()
        if all(job.has_ended() or job.thread is own.thread for job in jobs):
            _on_the_console[bar] = own
            return None
    PATCH.prevented += 1
    plain = {"force_terminal": False, "force_jupyter": False, "force_interactive": False}
    return importlib.import_module("rich.console").Console(**options | plain)


def _stopped(bar: Any) -> None:
    with shared_changes.lock:
        _on_the_console.pop(bar, None)


@PATCH.step(*in_trainer("callbacks.progress.rich_progress"))
def bars(target: Target) -> None:
    target.edit(
        "RichProgressBar._init_progress",
        surround("reconfigure()", by=_UNLESS_TAKEN),
        substitute("get_console()", by="_fxtl_console or HERE"),
        own_console=_own_console,
    )
    stopping = wrap_body("try:\n    BODY\nfinally:\n    _fxtl_stopped(self)")
    target.edit("RichProgressBar._stop_progress", stopping, stopped=_stopped)
