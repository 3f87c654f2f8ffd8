"""The races of autotuning, its checks for harm and its known limits."""

import importlib.util
from functools import partial
from types import SimpleNamespace

import torch

from fxtl_autopatch._races.harness import (
    Gate,
    Skip,
    crossed,
    during,
    expect,
)
from patches.scenarios import Scenarios

scenarios = Scenarios("autotuning")


@scenarios.race("two threads tuned")
def first_launches_of_an_inductor_kernel():
    if importlib.util.find_spec("triton") is None:
        raise Skip("Triton is not installed")
    from torch._inductor.runtime.hints import DeviceProperties, HeuristicType
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner
    from triton import Config

    def kernel():
        pass

    def launcher_for(config):
        def launcher(*args, stream):
            pass

        facts = dict.fromkeys(["cache_hash", "store_cubin", "n_regs", "n_spills", "shared"], 0)
        vars(launcher).update(facts, config=config)
        return launcher

    def bench(launcher, *args, **kwargs):
        timed.append(launcher)
        gate.stop()
        return 1.0

    kernel.arg_names, kernel.fn, kernel.src = [], kernel, ""
    configs, timed, gate = [Config({"XBLOCK": size}) for size in (64, 128)], [], Gate()
    device = DeviceProperties(type="cuda", index=0, multi_processor_count=1, cc=90)
    meta = {"device": device, "signature": {}}
    tuner = CachingAutotuner(kernel, meta, configs, None, [], False, HeuristicType.POINTWISE)
    tuner.launchers, tuner.bench = list(map(launcher_for, configs)), bench
    during(gate, lambda: tuner.run(stream=0), lambda: tuner.run(stream=0), may_wait=True)
    expect(len(timed) == 2, "two threads tuned one kernel at once")


@scenarios.race("another's values|not a mapping|KeyError")
def two_threads_tune_a_kernel_that_works_in_place():
    if importlib.util.find_spec("triton") is None:
        raise Skip("Triton is not installed")
    import triton

    def add_one(x, gate, **options):
        x += 1
        gate.stop()

    def time_once(launch, quantiles):
        return launch() or [1.0, 1.0, 1.0]

    configs = [triton.Config({"BLOCK": size}) for size in (32, 64)]
    tuning = triton.autotune(configs, key=[], restore_value=["x"], do_bench=time_once)
    kernel = tuning(SimpleNamespace(arg_names=["x", "gate"], fn=add_one, run=add_one))
    tensors = torch.zeros(1), torch.full((1,), 100.0)
    crossed(*(lambda gate, x=x: partial(kernel.run, x, gate) for x in tensors))
    expect([x.item() for x in tensors] == [1, 101], "a tensor got another's values")
