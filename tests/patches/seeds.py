"""The thread_seeds patch."""

import torch
import torch.nn.functional as F
from torch._inductor import inductor_prims
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from fxtl_autopatch._races.harness import Worker, expect, scenario

DRAWS = [
    lambda: torch.rand(3),
    lambda: torch.randn(40),
    lambda: torch.randint(9, (3,)),
    lambda: torch.randperm(9),
    lambda: torch.normal(torch.zeros(3), torch.ones(3)),
    lambda: torch.bernoulli(torch.full((9,), 0.5)),
    lambda: torch.multinomial(torch.ones(9), 3),
    lambda: torch.poisson(torch.ones(3)),
    lambda: torch.binomial(torch.full((3,), 9.0), torch.full((3,), 0.5)),
    lambda: torch.distributions.Dirichlet(torch.ones(3)).sample(),
    lambda: torch.distributions.Gamma(1.0, 1.0).sample(),
    lambda: torch.empty(3).exponential_().cauchy_().geometric_(0.5).log_normal_(),
    lambda: F.rrelu(-torch.ones(3), training=True),
    lambda: F.dropout(torch.ones(9)),
    lambda: F.scaled_dot_product_attention(*torch.ones(3, 1, 4, 4), dropout_p=0.5),
    lambda: torch.nn.Linear(2, 2).weight,
    lambda: torch.vmap(lambda t: t + torch.rand(()), randomness="different")(torch.ones(3)),
    lambda: torch.stack(list(torch.utils.data.DataLoader(range(9), shuffle=True))),
    lambda: inductor_prims.seeds(2, torch.device("cpu")),
    lambda: torch.compile(lambda t: F.dropout(t), backend="aot_eager")(torch.ones(9)),
    lambda: torch.tensor(torch.initial_seed()),
]


def seeded_draws(between=int):
    torch.manual_seed(5)
    drawn = []
    for draw in DRAWS:
        between()
        drawn.append(draw().tolist())
    return drawn


@scenario("thread_seeds", "other numbers")
def every_kind_of_draw_is_the_threads_own():
    alone = seeded_draws()  # on the main thread, from torch's own generator
    state = torch.default_generator.get_state()
    beside = Worker(lambda: seeded_draws(lambda: Worker(DRAWS[0]).result())).result()
    expect(beside == alone, "a seeded thread drew other numbers than it would alone")
    expect(torch.equal(state, torch.default_generator.get_state()), "the main stream moved")


@scenario("thread_seeds", "not reproducible")
def unseeded_threads_differ_and_repeat():
    def run(own_draws):
        torch.manual_seed(1)
        torch.rand(own_draws)
        return [tuple(Worker(DRAWS[0]).result().tolist()) for _ in range(3)]

    first = run(1)
    expect(len(set(first)) == 3, "two threads have one stream")
    expect(run(50) == first, "the streams are not reproducible")


@scenario("(opted in)")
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
