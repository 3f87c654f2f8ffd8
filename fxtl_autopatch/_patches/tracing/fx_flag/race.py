"""The race that `fxtl-autopatch check` runs for fx_flag."""

from fxtl_autopatch._races import work
from fxtl_autopatch._races.bystanders import beside
from fxtl_autopatch._races.harness import NESTED, scenario
from fxtl_autopatch._races.work import warm


@scenario("fx_flag", NESTED)
def warm_during_symbolic_trace() -> None:
    beside(work.symbolic_trace, warm)
