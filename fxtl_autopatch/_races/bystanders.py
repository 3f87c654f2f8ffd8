"""Checks that several races make of a thread beside another's trace or compile."""

import subprocess
import sys
from collections.abc import Callable

from fxtl_autopatch._races.harness import TIMEOUT, Gate, Work, during, expect
from fxtl_autopatch._races.work import expect_healthy

Holder = Callable[[Gate], Work]


def beside(holder: Holder, bystander: Callable[[], Work], *, may_wait: bool = False) -> None:
    gate = Gate()
    during(gate, holder(gate), bystander(), may_wait=may_wait)
    expect_healthy()


def in_a_new_interpreter(*arguments: str) -> None:
    command = [sys.executable, "-m", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=2 * TIMEOUT, check=False)
    expect(done.returncode == 0, done.stderr.strip().rpartition("\n")[2])
