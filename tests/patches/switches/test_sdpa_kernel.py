"""The races of sdpa_kernel, its checks for harm and its known limits."""

import itertools
import random
import sys

import torch
import torch.nn.attention
from torch.nn import attention

from fxtl_autopatch._patches.switches.own_kernels.race import attend
from fxtl_autopatch._races.harness import Gate, Worker, crossed, during, expect, start
from fxtl_autopatch._races.kernels import only
from fxtl_autopatch._races.work import inside
from patches.scenarios import Scenarios

scenarios = Scenarios("sdpa_kernel")


@scenarios.race("undid the newer")
def newer_sdpa_block_outlasts_an_older():
    def second(gate):
        def hold():
            with attention.sdpa_kernel(attention.SDPBackend.FLASH_ATTENTION):
                gate.stop()
                return torch.backends.cuda.math_sdp_enabled()

        return hold

    first = inside(lambda: attention.sdpa_kernel(attention.SDPBackend.MATH))
    expect(not crossed(first, second)[1], "the older block's end undid the newer one")
    expect(torch.backends.cuda.math_sdp_enabled(), "a kernel stayed off")


def interrupted_at(place, function):
    """Raise KeyboardInterrupt at the start of that call. Returns whether there was one."""
    calls = itertools.count()

    def interrupt(frame, event, argument):
        if event == "call" and next(calls) == place:
            sys.setprofile(None)
            raise KeyboardInterrupt

    try:
        sys.setprofile(interrupt)
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


def _everyday_blocks():
    layer, x = torch.nn.Linear(4, 4), torch.ones(2, 4)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        torch.func.functional_call(layer, {"bias": torch.zeros(4)}, x)
    with torch.backends.cudnn.flags(), torch.autocast("cpu"):
        layer(x)


@scenarios.when_patched()
def interrupt_at_any_call_in_a_block_stops_no_other_thread():
    gate = Gate()
    start(gate.stop, gate)
    places = itertools.takewhile(lambda n: interrupted_at(n, _everyday_blocks), range(2000))
    expect(len([Worker(_everyday_blocks).result() for _ in places]) > 50, "too few interrupts")


@scenarios.when_patched()
def finalizer_at_any_call_may_open_a_block():
    def finalizing(frame, event, argument):
        if event == "call":
            with torch.backends.cudnn.flags(enabled=False):
                calls.append(Worker(lambda: torch.backends.cudnn.enabled))

    calls = []
    try:
        sys.setprofile(finalizing)
        _everyday_blocks()
    finally:
        sys.setprofile(None)
    expect(len([worker.result() for worker in calls]) > 50, "too few finalizers")
    expect(torch.backends.cudnn.enabled, "cuDNN stayed off")


@scenarios.race("stayed")
def kernel_blocks_in_any_order():
    """Seeded. Each thread holds one block, and they end in a shuffled order."""
    cuda, rng = torch.backends.cuda, random.Random(0)
    for _ in range(20):
        kernels = {Gate(): rng.choice(["MATH", "FLASH_ATTENTION"]) for _ in range(4)}
        workers = {gate: start(only(name)(gate), gate) for gate, name in kernels.items()}
        for gate in rng.sample(list(kernels), 4):
            gate.opened.set()
            workers[gate].result()
            del kernels[gate]
            wanted = list(kernels.values())[-1:] or ["MATH", "FLASH_ATTENTION"]
            found = ["MATH"] * cuda.math_sdp_enabled() + [
                "FLASH_ATTENTION"
            ] * cuda.flash_sdp_enabled()
            expect(found == wanted, "the wrong choice stayed")


@scenarios.limit("No available kernel|No viable backend")
def attention_beside_another_kernel_choice():
    gate, x = Gate(), torch.ones(4, 8)  # which the flash kernel cannot take
    during(gate, only("FLASH_ATTENTION")(gate), lambda: attend(x))
