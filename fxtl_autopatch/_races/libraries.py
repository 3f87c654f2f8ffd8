"""Races in the libraries that are built on torch."""

import importlib.util
import threading
from typing import Any

import torch

from .harness import Gate, Skip, Work, crossed, during, expect, same, scenario
from .work import X, inside

own = threading.local()


def library(name: str) -> Any:
    if torch.__version__ < "2.6" or importlib.util.find_spec(name) is None:
        raise Skip(f"{name} is not installed, or needs a newer torch")
    return importlib.import_module(name)


def stop_at_own_gate() -> None:
    getattr(own, "gate", Gate(armed=False)).stop()


@scenario("model_loading", "no weights")
def layer_built_during_empty_weights() -> None:
    gate, empty = Gate(), library("accelerate").init_empty_weights
    layer = during(gate, inside(empty)(gate), lambda: torch.nn.Linear(2, 2))[1]
    expect(not layer.weight.is_meta, "a bystander's layer has no weights")


@scenario("accelerate_state", "another's count")
def accelerators_keep_their_accumulation() -> None:
    accelerator = library("accelerate").Accelerator

    def accumulating(steps: int, gate: Gate) -> Work:
        def work() -> Any:
            made = accelerator(cpu=True, gradient_accumulation_steps=steps)
            gate.stop()
            return made.gradient_accumulation_steps

        return work

    counts = crossed(lambda gate: accumulating(2, gate), lambda gate: accumulating(3, gate))
    expect(counts == (2, 3), "a trainer accumulates for another's count of steps")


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
