"""The races of thread_seeds, its checks for harm and its known limits."""

import functools

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from fxtl_autopatch._races.harness import Worker, expect
from patches.scenarios import Scenarios
from patches.shared.devices import on_devices
from patches.shared.draws import DRAWS, seeded_draws

scenarios = Scenarios("thread_seeds")


@scenarios.race("another dropout mask")
@on_devices
def recompute_on_a_device_thread_replays_its_mask(sim):
    def block(t):
        if not sim.on_device_thread():
            Worker(lambda: torch.rand(99)).result()
        return t * torch.nn.functional.dropout(torch.ones(4, 64), 0.5).sum(1).to(t.device) * t

    def train(reentrant):
        x = sim.leaf()
        y = checkpoint(block, x, use_reentrant=reentrant)
        y.sum().backward()
        return torch.equal(x.grad.cpu(), 2 * y.detach().cpu())

    right = [Worker(functools.partial(train, reentrant)).result() for reentrant in (True, False)]
    expect(all(right), "backward used another dropout mask")


@scenarios.race("other numbers")
def every_kind_of_draw_is_the_threads_own():
    alone = seeded_draws()  # on the main thread, from torch's own generator
    state = torch.default_generator.get_state()
    beside = Worker(lambda: seeded_draws(lambda: Worker(DRAWS[0]).result())).result()
    expect(beside == alone, "a seeded thread drew other numbers than it would alone")
    expect(torch.equal(state, torch.default_generator.get_state()), "the main stream moved")


@scenarios.race("not reproducible")
def unseeded_threads_differ_and_repeat():
    def run(own_draws):
        torch.manual_seed(1)
        torch.rand(own_draws)
        return [tuple(Worker(DRAWS[0]).result().tolist()) for _ in range(3)]

    first = run(1)
    expect(len(set(first)) == 3, "two threads have one stream")
    expect(run(50) == first, "the streams are not reproducible")


@scenarios.when_patched()
def generators_modes_and_fakes_are_left_alone():
    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append((kwargs or {}).get("generator"))
            return operator(*args, **kwargs or {})

    def look():
        with Watching():
            torch.empty(2).uniform_()
        traced = make_fx(lambda x: x.normal_(), tracing_mode="fake")(torch.ones(2))
        explicit = torch.rand(2, generator=torch.Generator().manual_seed(2))
        explicit += torch.poisson(torch.ones(2), torch.Generator().manual_seed(2))
        return explicit.tolist(), traced.code, torch.rand(2, device="meta").shape

    seen = []
    expect(Worker(look).result() == look() and not any(seen), "the thread's generator showed")
