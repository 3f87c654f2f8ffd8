"""The race that `fxtl-autopatch check` runs for autotuning."""

import importlib.util
from types import SimpleNamespace

from fxtl_autopatch._races.harness import Gate, Skip, Work, crossed, expect, scenario


@scenario("autotuning", "lost its arguments")
def overlapping_triton_launches() -> None:
    if importlib.util.find_spec("triton") is None:
        raise Skip("Triton is not installed")
    triton = importlib.import_module("triton")
    tuner = object.__new__(triton.runtime.Autotuner)  # the constructor may need a GPU
    tuner.arg_names, tuner.configs = ["gate"], [triton.Config({})]

    def kernel(gate: Gate, **options: object) -> None:
        gate.stop()
        expect(tuner.nargs == {"gate": gate}, "a launch lost its arguments")

    def launching(gate: Gate) -> Work:
        return lambda: tuner.run(gate)

    tuner.fn = SimpleNamespace(run=kernel)
    crossed(launching, launching)
