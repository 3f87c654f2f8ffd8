"""The random_streams patch, and the draws that a compile makes."""

import asyncio
import itertools
import os
import random
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
import torch.nn.functional as F
from patches.seeds import DRAWS, seeded_draws
from torch.utils import checkpoint as checkpointing

from fxtl_autopatch._races.harness import (
    TIMEOUT,
    Gate,
    Worker,
    crossed,
    during,
    expect,
    need,
    scenario,
    start,
)
from fxtl_autopatch._races.work import X

MASK = "another dropout mask"
plain = partial(checkpointing.checkpoint, use_reentrant=False)
reentrant = partial(checkpointing.checkpoint, use_reentrant=True)


def nested(block, x):
    return plain(lambda t: reentrant(block, t).clone(), x)


def selective(block, x):
    contexts = need(checkpointing, "create_selective_checkpoint_contexts")
    return plain(block, x, context_fn=partial(contexts, [torch.ops.aten.mm.default]))


def draw():
    return torch.rand(4).tolist()


def recompute_beside(checkpoint, disturb, *, in_pass):
    """The other thread acts between the two draws of one pass through the block. The forward is
    pass 0."""
    gate, passes = Gate(), itertools.count()

    def block(x):
        first = F.dropout(x, 0.5)
        if next(passes) == in_pass:
            gate.stop()
        return first * F.dropout(x, 0.5)

    def train():
        x = torch.ones(256, requires_grad=True)
        y = checkpoint(block, x)
        y.sum().backward()
        return torch.equal(x.grad, 2 * y)

    right, drawn = during(gate, train, disturb)
    expect(right, f"backward used {MASK}")
    expect(disturb is not draw or drawn != draw(), "the recompute rewound the other thread")


for _act, _disturb in (("draw", draw), ("seed", partial(torch.manual_seed, 3))):
    for _checkpoint, _last in (("plain", 1), ("reentrant", 1), ("nested", 2), ("selective", 1)):
        for _where, _pass in (("forward", 0), ("backward", _last)):
            scenario("random_streams", MASK, name=f"{_act}_in_{_checkpoint}_{_where}")(
                partial(recompute_beside, globals()[_checkpoint], _disturb, in_pass=_pass)
            )
    # No gradient depends on the masks of the outer checkpoint's recompute.
    scenario("(unharmed)", name=f"{_act}_in_the_outer_recompute")(
        partial(recompute_beside, nested, _disturb, in_pass=1)
    )


@scenario("random_streams", "drawn twice")
def compiled_recompute_rewinds_nobody():
    gate = Gate()

    def pausing(x):
        gate.stop()
        return torch.rand_like(x)

    state, x = torch.get_rng_state(), torch.ones(4)
    wanted = torch.rand(4)
    repeat = partial(torch._prims.rng_prims.run_with_rng_state, state, pausing, x)
    repeated, other = during(gate, repeat, draw)
    expect(other != wanted.tolist(), "the same numbers were drawn twice")
    expect(torch.equal(repeated, wanted), "the draw was not repeated")


@scenario("random_streams", "not that of the draw")
def compiled_forward_saves_the_state_that_it_draws_from():
    def pausing(x):
        gate.stop()
        return torch.rand_like(x)

    operators, x, gate = torch._prims.rng_prims, torch.ones(4), Gate()
    forward = start(partial(operators.run_and_save_rng_state, pausing, x), gate)
    draw()
    gate.opened.set()
    state, drawn = forward.result()
    repeated = operators.run_with_rng_state(state, torch.rand_like, x)
    expect(torch.equal(repeated, drawn), "the saved state is not that of the draw")


@scenario("random_streams", MASK)
def recompute_on_a_device_thread():
    need(torch, "accelerator")
    import stand_in

    def block(x):
        Worker(lambda: orders.submit(draw).result(TIMEOUT)).result()
        if stand_in.on_device_thread():
            stranger.opened.set()
            other.result()
        return F.dropout(x.cpu(), 0.5).to(x.device) * x

    orders, stranger = ThreadPoolExecutor(1), Gate()
    other = start(lambda: (stranger.stop(), draw()), stranger)
    x = torch.ones(256, device=stand_in.DEVICES[0], requires_grad=True)
    y = reentrant(block, x)
    y.sum().backward()
    expect(torch.equal(x.grad.cpu(), 2 * y.cpu()), f"backward used {MASK}")


@scenario("random_streams", "other numbers")
def every_kind_of_draw_follows_the_seed():
    alone, gate = seeded_draws(), Gate()
    asked, drawn = threading.Semaphore(0), threading.Semaphore(0)

    def stranger():
        gate.stop()
        for _ in DRAWS:
            asked.acquire(timeout=TIMEOUT)
            draw()
            drawn.release()

    start(stranger, gate)
    gate.opened.set()
    between = lambda: (asked.release(), drawn.acquire(timeout=TIMEOUT))  # noqa: E731
    beside = Worker(lambda: seeded_draws(between)).result()
    expect(beside == alone, "a seeded thread drew other numbers than it would alone")


@scenario("random_streams", "other numbers")
def helpers_share_their_trials_stream():
    pool = ThreadPoolExecutor(2)
    pool.submit(int).result(TIMEOUT)

    def trial(seed, gate):
        torch.manual_seed(seed)
        gate.stop()
        loader = torch.utils.data.DataLoader(range(9), batch_size=9, shuffle=True)
        return [
            Worker(draw).result(),
            pool.submit(draw).result(TIMEOUT),
            asyncio.run(asyncio.to_thread(draw)),
            torch.utils.data.random_split(range(9), [4, 5])[0].indices,
            next(iter(loader)).tolist(),
        ]

    alone = tuple(trial(seed, Gate()) for seed in (1, 2))
    together = crossed(*(lambda gate, s=seed: partial(trial, s, gate) for seed in (1, 2)))
    expect(together == alone, "a trial's helpers drew other numbers than in a process")


@scenario("random_streams", "drawn twice")
def fork_rng_rewinds_no_other_thread():
    gate = Gate()

    def forking():
        with torch.random.fork_rng(devices=[]):
            gate.stop()

    expect(during(gate, forking, draw)[1] != draw(), "the same numbers were drawn twice")


@scenario("random_streams", "the child hung")
def fork_while_another_thread_draws():
    drawing, stop, noise = threading.Event(), threading.Event(), torch.empty(5_000_000)

    def keep_drawing():
        while not stop.is_set():
            drawing.set()
            noise.normal_()

    worker = Worker(keep_drawing)
    for _ in range(3):
        drawing.clear()
        drawing.wait(TIMEOUT)
        if not (child := os.fork()):
            signal.alarm(5)
            torch.manual_seed(1)
            os._exit(0)
        expect(os.waitpid(child, 0)[1] == 0, "the child hung")
    stop.set()
    worker.result()


@scenario("(fault)")
def interrupt_at_any_call_of_a_draw_or_a_seed():
    def work_until(limit):
        def profile(frame, event, arg):
            if event == "call" and frame.f_globals["__name__"].startswith(
                ("fxtl_autopatch._state", "fxtl_autopatch._random")
            ):
                calls.append(None)
                if len(calls) == limit:
                    raise KeyboardInterrupt

        calls.clear()
        sys.setprofile(profile)
        try:
            torch.manual_seed(1), draw(), torch.get_rng_state()
        except KeyboardInterrupt:
            pass
        sys.setprofile(None)

    calls = []
    Worker(lambda: torch.manual_seed(2)).result()
    work_until(-1)
    for limit in range(1, len(calls) + 1):
        work_until(limit)
        Worker(draw).result()  # it hangs if a lock is still held


@scenario("random_state", "drawn twice")
def backend_draws_beside_another_thread():
    def drawing(graph, inputs):
        both()
        gate.stop()
        return graph.forward

    def both():
        return draw(), random.random()

    torch.manual_seed(0), random.seed(0)
    gate, wanted = Gate(), [both(), both()]
    torch.manual_seed(0), random.seed(0)
    first = during(gate, lambda: torch.compile(lambda t: t + 1, backend=drawing)(X), both)[1]
    expect([first, both()] == wanted, "the backend's draws stayed, or others were drawn twice")


@scenario("random_streams", "seed was lost")
def seeded_draws_under_the_python_dispatcher():
    """A compile turns that dispatcher on, and backends draw inside it."""

    def drawing(seed, gate):
        torch.manual_seed(seed)
        gate.stop()
        with torch._dispatch.python.enable_python_dispatcher():
            return draw()

    alone = drawing(1, Gate()), drawing(2, Gate())
    beside = crossed(*(lambda gate, seed=seed: partial(drawing, seed, gate) for seed in (1, 2)))
    expect(beside == alone, "a thread's seed was lost")
