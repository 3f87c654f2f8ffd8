"""The race that `fxtl-autopatch check` runs for fx_patcher."""

from torch import nn

from fxtl_autopatch._races import work
from fxtl_autopatch._races.bystanders import beside
from fxtl_autopatch._races.harness import FOREIGN_TRACER, Work, expect, same, scenario
from fxtl_autopatch._races.work import Net, X


def eager_module() -> Work:
    net = Net()
    wanted = net(X)

    def check() -> None:
        expect(same(net(X), wanted), "an eager module gave a wrong result")
        expect(type(net.linear.weight) is nn.Parameter, "a parameter was replaced by a Proxy")

    return check


@scenario("fx_patcher", FOREIGN_TRACER)
def eager_module_during_symbolic_trace() -> None:
    beside(work.symbolic_trace, eager_module)
