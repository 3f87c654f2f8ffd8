"""The race that `fxtl-autopatch check` runs for lightning_progress."""

import io
import sys
from unittest import mock

from fxtl_autopatch._races.harness import Gate, Work, crossed, expect, scenario
from fxtl_autopatch._races.libraries import library


@scenario("lightning_progress", "empty list|live display|redirected")
def progress_bars_overlap() -> None:
    library("rich")
    kind, stdout = library("lightning.pytorch.callbacks").RichProgressBar, sys.stdout

    def showing(gate: Gate) -> Work:
        def show() -> None:
            bar = kind(console_kwargs={"file": io.StringIO(), "force_terminal": True})
            bar.on_train_start(trainer := mock.Mock(), None)
            gate.stop()
            bar.teardown(trainer, None, "fit")

        return show

    try:
        crossed(showing, showing)
    finally:
        left, sys.stdout = sys.stdout, stdout
    expect(left is stdout, "sys.stdout was left redirected")
