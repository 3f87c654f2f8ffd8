"""The race that `fxtl-autopatch check` runs for lightning_folders."""

import tempfile

from fxtl_autopatch._races.harness import Gate, Work, crossed, expect, scenario
from fxtl_autopatch._races.libraries import library


@scenario("lightning_folders", "one folder")
def loggers_pick_their_versions_together() -> None:
    logger = library("lightning.pytorch.loggers").CSVLogger

    def picking(gate: Gate) -> Work:
        return lambda: (logger(root).version, gate.stop())[0]  # type: ignore[func-returns-value]

    with tempfile.TemporaryDirectory() as root:
        expect(crossed(picking, picking) == (0, 1), "two trials log to one folder")
