"""The race that `fxtl-autopatch check` runs for constant_names."""

from typing import Any

from torch.fx.experimental.proxy_tensor import make_fx

from fxtl_autopatch._races.harness import Gate, during, expect, scenario
from fxtl_autopatch._races.work import X


@scenario("constant_names", "other keys")
def constants_named_beside_another_trace() -> None:
    def keys(count: int, gate: Gate) -> list[str]:
        constants = [X + number for number in range(count)]

        def function(x: Any) -> Any:
            for constant in constants:
                x = x + constant
                gate.stop()
            return x

        return sorted(make_fx(function)(X).state_dict())

    gate, idle = Gate(), Gate(armed=False)
    found = during(gate, lambda: keys(2, gate), lambda: keys(4, idle))[0]
    expect(found == keys(2, idle), "a graph has other keys than it has alone")
