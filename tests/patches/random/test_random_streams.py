"""The races of random_streams, its checks for harm and its known limits."""

import asyncio
import concurrent.futures
import gc
import itertools
import os
import signal
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue

import torch
import torch.nn.functional as F
from torch.utils import checkpoint as checkpointing
from torch.utils.checkpoint import checkpoint

from fxtl_autopatch._races.harness import (
    TIMEOUT,
    Gate,
    Worker,
    crossed,
    during,
    expect,
    need,
    same,
    start,
    wait,
)
from fxtl_autopatch._races.work import X
from patches.neighbours import Exporter, in_an_unjoined_thread
from patches.scenarios import Scenarios
from patches.shared.draws import DRAWS, draw, from_seed, seeded_draws
from patches.shared.interrupts import interrupt_at_call
from patches.shared.threads import python_calls, server, server_that_began_with

scenarios = Scenarios("random_streams")


MASK = "another dropout mask"


plain = partial(checkpointing.checkpoint, use_reentrant=False)


reentrant = partial(checkpointing.checkpoint, use_reentrant=True)


def nested(block, x):
    return plain(lambda t: reentrant(block, t).clone(), x)


def selective(block, x):
    contexts = need(checkpointing, "create_selective_checkpoint_contexts")
    return plain(block, x, context_fn=partial(contexts, [torch.ops.aten.mm.default]))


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
    for _kind, _checkpoint, _last in (
        ("plain", plain, 1),
        ("reentrant", reentrant, 1),
        ("nested", nested, 2),
        ("selective", selective, 1),
    ):
        for _where, _pass in (("forward", 0), ("backward", _last)):
            scenarios.race(MASK, name=f"{_act}_in_{_kind}_{_where}")(
                partial(recompute_beside, _checkpoint, _disturb, in_pass=_pass)
            )
    # No gradient depends on the masks of the outer checkpoint's recompute.
    scenarios.harmless(name=f"{_act}_in_the_outer_recompute")(
        partial(recompute_beside, nested, _disturb, in_pass=1)
    )


@scenarios.race("drawn twice")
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


@scenarios.race("not that of the draw")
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


@scenarios.race(MASK)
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


@scenarios.race("other numbers")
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


@scenarios.race("other numbers")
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


@scenarios.race("drawn twice")
def fork_rng_rewinds_no_other_thread():
    gate = Gate()

    def forking():
        with torch.random.fork_rng(devices=[]):
            gate.stop()

    expect(during(gate, forking, draw)[1] != draw(), "the same numbers were drawn twice")


@scenarios.race("the child hung")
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


@scenarios.when_patched()
def interrupt_at_any_call_of_a_draw_or_a_seed():
    def seed_and_draw():
        torch.manual_seed(1), draw(), torch.get_rng_state()

    def work_until(limit):
        packages = "fxtl_autopatch._state", "fxtl_autopatch._random"
        return interrupt_at_call(limit, seed_and_draw, into=packages)

    Worker(lambda: torch.manual_seed(2)).result()
    for limit in range(1, work_until(-1) + 1):
        work_until(limit)
        Worker(draw).result()  # it hangs if a lock is still held


@scenarios.race("seed was lost")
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


@scenarios.harmless()
def draws_run_no_python_until_there_is_something_to_keep_apart():
    torch.manual_seed(0)
    for function in (lambda t: t.sin(), lambda t: t.cos()):  # tqdm's monitor starts in the first
        torch.compile(function, backend="aot_eager")(X)
    checkpoint(torch.nn.Dropout(), X.clone().requires_grad_(), use_reentrant=False).sum().backward()
    Exporter(int)
    torch.manual_seed(0)
    Worker(draw).result()
    expect(python_calls(lambda: torch.rand(1)) == 1, "a draw went through Python")


@scenarios.harmless()
def paired_transforms_in_threads_that_nobody_joins():
    def request():
        state, noise = torch.get_rng_state(), []
        for _ in ("image", "mask"):
            torch.set_rng_state(state.clone())
            noise.append(draw())
        answers.put(noise)

    torch.manual_seed(0)
    answers = SimpleQueue()
    for wanted in from_seed(0, 3):
        threading.Thread(target=request).start()
        expect(answers.get(timeout=TIMEOUT) == [wanted] * 2, "a request got other noise")


@scenarios.race("other noise|drawn twice")
def paired_transform_beside_a_prefetcher():
    def transform():
        state, image = torch.get_rng_state(), [draw()]
        gate.stop()
        image.append(draw())
        torch.set_rng_state(state)
        return image, [draw(), draw()], draw()

    gate = Gate()
    (image, mask, later), prefetched = during(gate, transform, draw)
    expect(image == mask, "the mask got other noise")
    expect(len({*map(tuple, [*image, later, prefetched, draw()])}) == 5, "numbers were drawn twice")


@scenarios.race("drawn twice")
def larger_draw_after_fork_rng_runs_into_nobodys_numbers():
    def forking():
        with torch.random.fork_rng(devices=[]):
            torch.rand(1)
            gate.stop()
        return draw()

    gate = Gate()
    own, other = during(gate, forking, draw)
    expect({*own}.isdisjoint(other), "numbers were drawn twice")


@scenarios.harmless()
def waiters_of_a_seeded_threads_tasks_draw_different_numbers():
    def dispatch():
        torch.manual_seed(0)
        return [pool.submit(int) for _ in range(3)]

    with ThreadPoolExecutor(3) as pool:
        futures, gate, box = SimpleQueue(), Gate(), []
        dispatcher = start(lambda: (box.extend(dispatch()), gate.stop()), gate)
        waiters = [Worker(lambda: (futures.get().result(), draw())[1]) for _ in box]
        gate.opened.set()
        dispatcher.result()
        list(map(futures.put, box))
        expect(len({tuple(waiter.result()) for waiter in waiters}) == 3, "draws were repeated")


@scenarios.race("took a streaming")
def streaming_thread_outlasts_its_request():
    def stream():
        first = draw()
        gate.stop()
        return [first, draw()]

    def request():
        torch.manual_seed(7)
        return start(stream, gate)

    gate = Gate()
    with ThreadPoolExecutor(1) as pool:
        streamer = pool.submit(request).result(TIMEOUT)
        pool.submit(draw).result(TIMEOUT), draw()
    gate.opened.set()
    expect(streamer.result() == from_seed(7, 2), "a later request took a streaming one's numbers")


@scenarios.when_patched()
def finished_future_holds_one_stream_and_only_if_it_seeded():
    def streams():
        gc.collect()
        return sum(type(each).__name__ in ("Stream", "Mark") for each in gc.get_objects())

    with ThreadPoolExecutor(2) as pool:
        pool.submit(torch.default_generator.manual_seed, 0), pool.submit(torch.seed).result(TIMEOUT)
        before = streams()
        unseeded = [pool.submit(lambda: (torch.get_rng_state(), draw())) for _ in range(50)]
    expect(
        streams() <= before + 2 and all(f.done() for f in unseeded), "unseeded futures hold some"
    )
    with ThreadPoolExecutor(2) as pool:
        seeded = [pool.submit(torch.manual_seed, number) for number in range(50)]
    each = 2 if torch._C._has_cuda else 1  # a GPU's is only a seed until CUDA starts
    expect(streams() <= before + each * len(seeded) + 2, "seeded futures hold several")


def interrupted_at(place, work):
    """A Ctrl-C at the start of a Python function, or on the return from one of C's."""
    places = itertools.count()

    def profile(frame, event, argument):
        if work is os.fork and "fxtl_autopatch" not in frame.f_globals.get("__name__", ""):
            return  # other packages' handlers do not survive this
        if event == "call" and sys.version_info < (3, 11) and frame.f_lasti >= 0:
            return  # here an error in a resumed generator would skip its `finally`; no signal does
        if event in ("call", "c_return") and next(places) == place:
            raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        work()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return next(places) > place


@scenarios.when_patched()
def interrupt_anywhere_in_a_fork_or_in_fork_rng():
    def forked():
        with torch.random.fork_rng(devices=[]):
            draw()

    orders, answers, parent = SimpleQueue(), SimpleQueue(), os.getpid()
    Worker(lambda: [answers.put(draw()) for _ in iter(orders.get, None)])
    sys.unraisablehook = lambda error: None  # Python ignores what a fork's handlers raise
    forked(), gc.freeze()
    for work in (forked, os.fork):
        for place in itertools.takewhile(lambda n, w=work: interrupted_at(n, w), range(5000)):
            if os.getpid() != parent:
                os._exit(0)
            gc.collect(), torch.manual_seed(place), orders.put(True)
            found = [answers.get(timeout=TIMEOUT), draw()]
            expect(found == from_seed(place, 2), f"something was left open at place {place}")
        if os.getpid() != parent:
            os._exit(0)


def in_an_untaken_task(pool, function):
    found = []
    concurrent.futures.wait([pool.submit(lambda: found.append(function()))], TIMEOUT)
    return found[0]


@scenarios.harmless()
def seed_outlives_a_job_that_nobody_waits_for():
    torch.default_generator.set_state(torch.default_generator.get_state())
    with ThreadPoolExecutor(3) as pool:
        for seed, run in enumerate([in_an_unjoined_thread, lambda f: in_an_untaken_task(pool, f)]):
            run(lambda seed=seed, run=run: run(lambda: torch.manual_seed(seed)))
            expect([run(draw), draw(), run(draw)] == from_seed(seed, 3), "a seed was lost")


@scenarios.harmless()
def later_requests_get_the_newest_seed_under_a_seeded_server():
    torch.manual_seed(0)
    with ThreadPoolExecutor(2) as pool:
        ways = [in_an_unjoined_thread, lambda f: in_an_untaken_task(pool, f)]
        for seed, (seeding, drawing) in enumerate(itertools.product(ways, ways), 1):
            seeding(lambda seed=seed: torch.manual_seed(seed))
            expect([drawing(draw), drawing(draw)] == from_seed(seed, 2), "a seed was lost")
        torch.manual_seed(9)
        expect([way(draw) for way in ways] == from_seed(9, 2), "the server's new seed was lost")


@scenarios.race("the sampler's numbers")
def seeded_trainer_keeps_its_stream_when_a_sampler_ends():
    torch.manual_seed(1)
    first = draw()
    in_an_unjoined_thread(lambda: (torch.manual_seed(0), draw()))
    Worker(int).result()
    expect([first, draw()] == from_seed(1, 2), "the trainer went on with the sampler's numbers")


@scenarios.race("drawn twice")
def unseeded_trainer_is_not_rewound_by_samplers_that_end():
    def sample():
        torch.manual_seed(0)
        found.append(ask())

    ask, found = server(draw), []
    for _ in range(3):
        in_an_unjoined_thread(sample)
        found.append(ask())
    expect(len({*map(tuple, found)}) == 6, "numbers were drawn twice")


@scenarios.harmless()
def owner_of_a_stream_rewinds_its_batch_thread():
    def train():
        torch.manual_seed(1)
        ask, state = server(draw), torch.get_rng_state()
        first = ask(), draw()
        for same_or_copy in (state, state.clone()):
            torch.set_rng_state(same_or_copy)
            expect((ask(), draw()) == first, "the step after the restore drew other numbers")

    train(), Worker(train).result()


def _branch(x):
    return torch.dropout(x, 0.5, True) * x


def _ensemble(x):
    return torch.jit.wait(torch.jit.fork(_branch, x))


@scenarios.harmless()
def forked_script_draws_for_its_caller():
    def request():
        torch.manual_seed(3)
        x = torch.ones(32, requires_grad=True)
        (y := checkpoint(ensemble, x, use_reentrant=True)).sum().backward()
        return y.tolist(), torch.equal(x.grad, 2 * y)

    ensemble = need(torch.jit, "script")(_ensemble)
    first, second = Worker(request).result(), Worker(request).result()
    expect(first == second and first[1], "a branch drew from another stream than its caller's")


class _Sampler(torch.nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x)


def _compiled_ahead_of_time(model, folder):
    os.environ.setdefault("CONDA_PREFIX", sys.prefix)  # conda-forge's builds look for headers there
    if not hasattr(torch._inductor, "aoti_load_package"):
        return torch._export.aot_load(torch._export.aot_compile(model, (X,)), "cpu")
    program, path = torch.export.export(model, (X,)), f"{folder}/model.pt2"
    torch._inductor.aoti_compile_and_package(program, package_path=path)
    return torch._inductor.aoti_load_package(path)


@scenarios.when_patched()
def seeded_requests_share_an_aot_inductor_model():
    """Without the lock, the second request waits with the GIL in hand, and the process hangs."""

    def stop_in_a_draw(frame, event, argument):
        if event == "call" and frame.f_globals["__name__"] == "fxtl_autopatch._random.kernels":
            gate.stop()

    def request(seed):
        torch.manual_seed(seed), sys.setprofile(stop_in_a_draw)
        return model(X).tolist()

    with tempfile.TemporaryDirectory() as folder:
        model, gate = _compiled_ahead_of_time(_Sampler(), folder), Gate()
        alone = tuple((torch.manual_seed(seed), model(X).tolist())[1] for seed in (1, 2))
        found = during(gate, partial(request, 1), partial(request, 2), may_wait=True)
    expect(found == alone, "a request drew other numbers than it does alone")


def _in_the_middle_of(work, handler):
    """Run the handler at each place in turn at which Python could run a signal's."""
    for place in itertools.count():
        places = itertools.count()

        def profile(frame, event, argument, place=place, places=places):
            if event in ("call", "c_return") and next(places) == place:
                handler()

        try:
            sys.setprofile(profile)
            result = work()
        finally:
            sys.setprofile(None)
        yield result
        if next(places) <= place:
            return


@scenarios.when_patched()
def handler_waits_for_a_thread_that_draws():
    """Whether that thread shares the stream or has its own, no number is lost or drawn twice."""

    def seeded():
        if not theirs:
            torch.manual_seed(2)
        return draw()

    def handler():
        ours.append(sharing())
        theirs.append(own())

    sys.modules["fxtl_autopatch._random.draw_lock"]._PATIENCE = 0.01
    sharing, own, ours, theirs = server(draw), server(seeded), [], []
    torch.manual_seed(1)
    for drawn in _in_the_middle_of(lambda: (torch.get_rng_state(), draw())[1], handler):
        ours.append(drawn)
        theirs.append(own())  # so that the next draw has to put its stream back in
    expect(sorted(ours) == sorted(from_seed(1, len(ours))), "the shared stream is out of step")
    expect(theirs == from_seed(2, len(theirs)), "the other stream is out of step")


@scenarios.harmless()
def finalizer_waits_for_a_thread_that_draws():
    class Loader:
        def __del__(self):
            answers.append(ask())

    def collect_inside(frame, event, argument):
        if event == "c_return" and "redispatch" in str(argument):
            loaders.clear()

    ask, answers, loaders = server(draw), [], [Loader()]
    torch.get_rng_state(), gc.collect()
    sys.setprofile(collect_inside)
    draw()
    sys.setprofile(None)
    loaders.clear()
    expect(len(answers) == 1, "the thread never drew")


@scenarios.race("another's stream")
def interrupt_as_routing_starts():
    def trial(seed):
        torch.manual_seed(seed)
        gate.stop()
        return draw()

    Exporter(int)
    for place in (10, 1000, 30_000):
        interrupted_at(place, torch.get_rng_state)
    gate = Gate()
    found = during(gate, lambda: trial(1), lambda: trial(2))
    expect(list(found) == from_seed(1, 1) + from_seed(2, 1), "a thread drew from another's stream")


@scenarios.limit("kept its own seed", right_on_stock=True)
def seeded_server_expects_the_main_threads_seed():
    ask = server_that_began_with(lambda: torch.manual_seed(0), lambda: torch.rand(2))
    torch.manual_seed(5)
    wanted = torch.rand(2, generator=torch.Generator().manual_seed(5))
    expect(same(ask(), wanted), "the server kept its own seed")


@scenarios.limit("another dropout mask", right_on_stock=True)
def checkpoint_gets_its_mask_from_a_server():
    ask = server_that_began_with(int, lambda: torch.nn.functional.dropout(torch.ones(64)))
    x = torch.ones(64, requires_grad=True)
    y = checkpoint(lambda t: t * ask(), x, use_reentrant=False)
    y.sum().backward()
    expect(torch.equal(x.grad, y), "backward used another dropout mask")


@scenarios.limit("lost its seed", right_on_stock=True)
def request_answers_before_its_thread_ends():
    gate = Gate()
    start(lambda: (torch.manual_seed(7), gate.stop()), gate)
    expect(Worker(torch.initial_seed).result() == 7, "the next request lost its seed")


@scenarios.limit("kept its own seed", right_on_stock=True)
def seeded_starter_hears_of_a_seed_by_an_event():
    torch.manual_seed(1)
    with ThreadPoolExecutor(1) as pool:
        concurrent.futures.wait([pool.submit(torch.manual_seed, 7)], TIMEOUT)
        expect(torch.initial_seed() == 7, "the starter kept its own seed")


@scenarios.limit("drawn twice")
def owner_rewinds_a_running_helper():
    state, first = torch.get_rng_state(), Worker(lambda: torch.rand(2)).result()
    torch.set_rng_state(state)
    expect(not same(Worker(lambda: torch.rand(2)).result(), first), "numbers were drawn twice")


@scenarios.when_patched()
def newest_seed_wins_when_two_tasks_end_at_once():
    def older():
        torch.manual_seed(1)
        sys.setprofile(lambda frame, *_: frame.f_code is turns._inherit.__code__ and pause())

    def pause():
        sys.setprofile(None)
        is_passing_on.set()
        wait(cannot_go_on)

    def newer():
        wait(is_passing_on)
        torch.manual_seed(2)
        sys.setprofile(lambda frame, *_: frame.f_code is waiting and cannot_go_on.set())

    from fxtl_autopatch._random import turns

    is_passing_on, cannot_go_on = threading.Event(), threading.Event()
    waiting = turns.DrawLock._wait.__code__
    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(newer), pool.submit(older)]
        futures[0].add_done_callback(lambda _: cannot_go_on.set())
        concurrent.futures.wait(futures, TIMEOUT)
        expect(torch.initial_seed() == 2, "the older seed replaced the newer")


@scenarios.race("the main thread's seed")
def trial_that_took_over_its_helpers_seeds_keeps_them():
    def trial():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(torch.manual_seed, 1).result(TIMEOUT)
            in_an_untaken_task(pool, lambda: torch.manual_seed(2))
            gate.stop()
            return torch.initial_seed()

    gate = Gate()
    worker = start(trial, gate)
    torch.manual_seed(3)
    gate.opened.set()
    expect(worker.result() == 2, "a trial went on from the main thread's seed")
