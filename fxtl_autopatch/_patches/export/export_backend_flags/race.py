"""The race that `fxtl-autopatch check` runs for export_backend_flags."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fxtl_autopatch._races import work
from fxtl_autopatch._races.harness import crossed, expect, scenario
from fxtl_autopatch._races.work import expect_healthy


@scenario("export_backend_flags", "came back on")
def backend_flags_after_overlapping_exports() -> None:
    @contextmanager
    def switched_off() -> Iterator[None]:  # alone, so that other faults of export do not hide it
        with sys.modules["torch.export._trace"]._ignore_backend_decomps():
            yield
            expect(not torch.backends.mkldnn.enabled, "oneDNN came back on in mid-export")

    crossed(work.inside(switched_off), work.inside(switched_off))
    expect_healthy()
