"""The steps of differential.py's `gpu` setting. Pretend kernels compute nothing, so these return
what was launched and how far each generator has gone."""

import threading

import gpus
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch.utils.checkpoint import checkpoint


def _two_graphs(x):
    x = F.dropout(x.sin())
    torch._dynamo.graph_break()
    return x.cos()


GRAPHED = torch.compile(_two_graphs, mode="reduce-overhead")
TUNED = torch.compile(lambda x: (x + x.T).relu(), options={"max_autotune_pointwise": True})
outputs = []


@triton.autotune([triton.Config({"BLOCK": n}) for n in (32, 64)], key=[], restore_value=["x"])
@triton.jit
def add_one(x, BLOCK: tl.constexpr):
    places = x + tl.arange(0, BLOCK)
    tl.store(places, tl.load(places) + 1)


def _ones(rng, **options):
    return torch.ones(8, 8, device=f"cuda:{rng.randrange(2)}", **options)


def _perhaps_in_a_helper(rng, work):
    if rng.random() < 0.5:
        return work()
    (helper := threading.Thread(target=work)).start()
    return helper.join(300)


def seed(rng):
    seeder = rng.choice(
        [torch.manual_seed] * 3 + [torch.cuda.manual_seed_all, torch.cuda.manual_seed]
    )
    _perhaps_in_a_helper(rng, lambda: seeder(rng.randrange(100)))


def draw(rng):
    def work():
        with torch.random.fork_rng([0, 1], enabled=rng.random() < 0.3):
            x = _ones(rng, requires_grad=True)
            block = rng.choice([F.dropout, lambda t: t * torch.rand_like(t)])
            checkpoint(block, x, use_reentrant=rng.random() < 0.5).sum().backward()

    _perhaps_in_a_helper(rng, work)


def mark_step(rng):
    torch.compiler.cudagraph_mark_step_begin()


def infer(rng):
    with torch.no_grad():
        outputs[:] = [*outputs[-1:], GRAPHED(_ones(rng))]


def train(rng):
    GRAPHED(_ones(rng, requires_grad=True)).sum().backward()


def read_old_output(rng):
    return [output.clone().shape for output in outputs[:1]]


def launch_tuned(rng):
    x = torch.ones(8, 8, device="cuda:0")
    _perhaps_in_a_helper(rng, lambda: (add_one[1,](x), TUNED(x)))


STEPS = [seed, draw, draw, mark_step, infer, infer, train, read_old_output, launch_tuned]


def observe():
    states = [torch.cuda.get_rng_state(index).tolist() for index in range(2)]
    return {"generators": states, "launches": [sorted(set(gpus.launches(n))) for n in range(2)]}
