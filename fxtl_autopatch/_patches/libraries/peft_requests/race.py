"""The race that `fxtl-autopatch check` runs for peft_requests."""

import threading
from typing import Any

import torch

from fxtl_autopatch._races.harness import Gate, during, expect, same, scenario
from fxtl_autopatch._races.libraries import library
from fxtl_autopatch._races.work import X

own = threading.local()


def stop_at_own_gate() -> None:
    getattr(own, "gate", Gate(armed=False)).stop()


class Layers(torch.nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(4, 4)

    def forward(self, x: Any) -> Any:
        stop_at_own_gate()
        return self.layer(x)


def with_adapters(*names: str) -> Any:
    peft = library("peft")
    options = {"r": 2, "target_modules": ["layer"], "init_lora_weights": False}
    model = peft.get_peft_model(Layers(), peft.LoraConfig(**options))
    for name in names:
        model.add_adapter(name, peft.LoraConfig(**options))
    return model.eval()


@scenario("peft_requests", "another's adapter")
def request_beside_anothers_adapter() -> None:
    model, gate = with_adapters("other"), Gate()

    def request() -> Any:
        own.gate = gate
        return model(X, adapter_names=["other"] * len(X))

    wanted = request(), model(X)
    answers = during(gate, request, lambda: model(X))
    expect(all(map(same, answers, wanted)), "a request was answered by another's adapter")
