"""The races of peft_requests, its checks for harm and its known limits."""

import torch

from fxtl_autopatch._patches.libraries.peft_requests.race import with_adapters
from fxtl_autopatch._races.harness import Worker, crossed, expect, same
from fxtl_autopatch._races.work import X
from patches.scenarios import Scenarios
from patches.shared.threads import at_own_gate, idle_thread

scenarios = Scenarios("peft_requests")


@scenarios.as_on_stock()
def compiled_request_with_adapter_names():
    torch.manual_seed(0)
    model = with_adapters("first").requires_grad_(False)
    layers = model.get_base_model()
    layers.forward = torch.compile(lambda x: layers.layer(x), backend="eager", fullgraph=True)
    return [model(X, adapter_names=[name, "default"]).tolist() for name in ("first", "default")]


@scenarios.race("another's adapter")
def overlapping_requests_for_two_adapters():
    model = with_adapters("first", "second")
    requests = [lambda n=name: model(X, adapter_names=[n, n]) for name in ("first", "second")]
    wanted = [request() for request in requests]
    answers = crossed(*map(at_own_gate, requests))
    expect(all(map(same, answers, wanted)), "a request was answered by another's adapter")


@scenarios.harmless()
def request_hands_its_layer_to_a_helper():
    model = with_adapters("first")
    wanted, layers = model(X, adapter_names=["first"] * 2), model.get_base_model()
    layers.forward = lambda x: Worker(lambda: layers.layer(x)).result()
    idle_thread()
    expect(same(model(X, adapter_names=["first"] * 2), wanted), "the helper lost the adapter")
