"""How a patch's test file lists its scenarios. `conftest.py` makes a test of each.

A scenario is a function that raises if it sees a fault. It runs in a process of its own.
"""

import importlib
import sys
from functools import partial
from typing import NamedTuple

from fxtl_autopatch._patches import PATCHES
from fxtl_autopatch._races import harness

from .neighbours import SETTINGS

# These patches mend faults that the others would bring in, so stock passes their races.
MEND_OUR_OWN = {
    "thread_tracking": "lost its submitter's block",
    "autograd_threads": "lost its caller's state",
    "traced_imports": "(?i)import.result|IMPORT_NAME",
}


class Listed(NamedTuple):
    name: str
    kind: str  # the name of the method of Scenarios that listed it
    patch: str | None
    module: str
    fault: str = ""  # a pattern for what goes wrong
    is_checks: bool = False  # whether `check` runs it
    right_on_stock: bool = False
    only_if: bool = True
    has_company: bool = False


class Scenarios:
    """Those of one patch, beginning with the race in the patch's own folder."""

    def __init__(self, patch):
        self.patch, self.module, self.listed = patch, sys._getframe(1).f_globals["__name__"], []
        if patch is not None:
            importlib.import_module(f"{PATCHES[patch].package}.race")
            own = [(name, each) for name, each in harness.SCENARIOS.items() if each.patch == patch]
            for name, each in own:
                is_checks = name == own[0][0]
                self.listed.append(Listed(name, "race", patch, self.module, each.fault, is_checks))

    def _adding(self, kind, name, fault="", **facts):
        def add(function):
            listed = Listed(
                name or function.__name__, kind, self.patch, self.module, fault, **facts
            )
            assert listed.name not in harness.SCENARIOS, f"two scenarios are called {listed.name}"
            self.listed.append(listed)
            return harness.scenario(self.patch or "", fault, name=listed.name)(function)

        return add

    def race(self, fault="", *, name=""):
        """It passes patched. Where it fails on stock, it must be with this fault."""
        return self._adding("race", name, fault)

    def harmless(self, *, name=""):
        """It passes on stock, and must go on passing."""
        return self._adding("harmless", name)

    def when_patched(self, *, name=""):
        """It tests the package's own machinery, and so does not run on stock."""
        return self._adding("when_patched", name)

    def limit(self, fault, *, name="", right_on_stock=False, only_if=True):
        """It fails patched, if `only_if` holds, and docs/limits.md must say so. One that is
        `right_on_stock` is the price of the patch, and must pass with that patch off."""
        return self._adding("limit", name, fault, right_on_stock=right_on_stock, only_if=only_if)

    def as_on_stock(self, *, name=""):
        """It returns what it sees, which must be the same on stock and patched. It starts in an
        interpreter that has only imported torch, and runs alone and in each kind of company."""

        def add(function):
            own = name or function.__name__
            self._adding("as_on_stock", own)(function)
            for setting, run in SETTINGS.items():
                self._adding("as_on_stock", own + setting, has_company=True)(partial(run, function))
            return function

        return add
