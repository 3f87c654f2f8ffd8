"""Random draws, and the numbers that a seed gives."""

import torch
import torch.nn.functional as F
from torch._inductor import inductor_prims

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


def draw():
    return torch.rand(4).tolist()


def from_seed(seed, count):
    generator = torch.Generator().manual_seed(seed)
    return [torch.rand(4, generator=generator).tolist() for _ in range(count)]
