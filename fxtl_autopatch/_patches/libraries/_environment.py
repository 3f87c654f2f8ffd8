"""Libraries pass a job's settings to themselves in `os.environ`, where another job overwrites them.

TrainingArguments does so with its precision and its compiler, and Lightning with its seed. In the
functions that write and read those variables, `os.environ` is replaced by an object that gives each
job what it, or a job that it works for, has put there. The real variable is still set, for
children.
"""

import os
import weakref
from typing import Any, NamedTuple

from fxtl_autopatch._rewrite.edits import substitute
from fxtl_autopatch._rewrite.patch import Step
from fxtl_autopatch._rewrite.target import Target
from fxtl_autopatch._state import shared_changes
from fxtl_autopatch._state.helpers import Listener
from fxtl_autopatch._state.jobs import MAIN, Job
from fxtl_autopatch._state.threads import current_job

_PREFIXES = ("ACCELERATE_", "PL_")


class _Write(NamedTuple):
    job: Any  # weakly
    value: str | None
    before: str | None  # what it was before any running job had set it


class _Environment(Listener):
    def __init__(self) -> None:
        self._latest: dict[str, _Write] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(os.environ, name)

    def __contains__(self, name: str) -> bool:
        return self.get(name) is not None

    def __getitem__(self, name: str) -> str:
        return self.get(name) or os.environ[name]

    def __setitem__(self, name: str, value: str) -> None:
        with shared_changes.lock:
            if name.startswith(_PREFIXES):
                job = current_job()
                self._latest[name] = _Write(weakref.ref(job), value, self._before_others(name))
                job.variables[name] = value
            os.environ[name] = value

    def _before_others(self, name: str) -> str | None:
        actual, write = os.environ.get(name), self._latest.get(name)
        if write is None or write.value != actual:
            return actual
        job = write.job()
        return actual if job is None or job is MAIN or job.has_ended() else write.before

    def get(self, name: str, default: Any = None) -> Any:
        with shared_changes.lock:
            value = self._before_others(name)
            # If the program has set the variable itself since, that holds for every job.
            if name in self._latest and self._latest[name].value == os.environ.get(name):
                tables = (job.variables for job in current_job().lineage())
                value = next((table[name] for table in tables if name in table), value)
        return default if value is None else value

    def waited_for(self, helper: Job) -> None:
        """As on stock, whoever waits for a helper goes on with what the helper has set."""
        if not helper.was_awaited:
            current_job().variables |= helper.variables


_ENVIRONMENT = _Environment()


def own_environment(*functions: str, through: str = "os.environ") -> Step:
    """A step for functions that reach such a variable through `os.environ`, or `os.getenv`."""
    own = "_fxtl_environment" if through == "os.environ" else "_fxtl_environment.get"

    def step(target: Target) -> None:
        for function in functions:
            target.edit(function, substitute(through, by=own), environment=_ENVIRONMENT)
        target.listen(_ENVIRONMENT)

    return step
