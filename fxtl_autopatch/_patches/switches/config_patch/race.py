"""The race that `fxtl-autopatch check` runs for config_patch."""

from torch._dynamo import config

from fxtl_autopatch._races.harness import Gate, during, expect, scenario
from fxtl_autopatch._races.work import inside


@scenario("config_patch", "leaked")
def config_patch_stays_in_its_thread() -> None:
    gate = Gate()
    patched = inside(lambda: config.patch(suppress_errors=True))(gate)
    expect(not during(gate, patched, lambda: config.suppress_errors)[1], "the option leaked")
