"""Generates programs that seed, draw, fork the generator and checkpoint across threads.

    python tests/whole/random_programs.py turns --programs 2000
    python tests/whole/random_programs.py overlap --programs 500

`turns`: the threads take turns, and must get stock's numbers. `overlap`: several seeded trials are
interleaved step by step with unseeded threads, and each must get what it gets in a stock process.
Every run has a process of its own, so that the first seed comes before any wrapper or kernel.
"""

import argparse
import asyncio
import json
import os
import random
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

TIMEOUT = 120
DEPTH = 3
WAYS = "thread executor warm warm_wide queued initializer pool map imap to_thread anyio shutdown"


def generate(rng, depth=0, *, direct, in_checkpoint=False):
    """A list of steps. `direct` allows those that name torch.default_generator."""
    kinds = ["draw"] * 4 + ["seed", "seed", "initial_seed", "state", "split", "replay"]
    kinds += ["direct_seed", "direct_state"] * direct
    if depth < DEPTH:
        kinds += ["elsewhere"] * 4 + ["fork_rng", "save_and_restore", "checkpoint"]
    steps = []
    for _ in range(rng.randint(1, 5)):
        kind = rng.choice(kinds)
        inner = None
        if kind in ("elsewhere", "fork_rng", "save_and_restore", "checkpoint"):
            within = in_checkpoint or kind == "checkpoint"
            inner = generate(rng, depth + 1, direct=direct, in_checkpoint=within)
        way = rng.choice(WAYS.split()) if kind == "elsewhere" else None
        steps.append((kind, way or rng.randrange(1000), inner))
    return steps


class Runner:
    def __init__(self, pause=lambda: None):
        self.pause, self.pools = pause, {}

    def pool(self, kind, workers, depth):
        if (kind, workers, depth) not in self.pools:
            self.pools[kind, workers, depth] = kind(workers)
        return self.pools[kind, workers, depth]

    def elsewhere(self, way, work, depth):
        import torch

        box = []
        if way == "thread":
            thread = threading.Thread(target=lambda: box.append(work()))
            thread.start()
            thread.join(TIMEOUT)
        elif way in ("executor", "shutdown", "initializer"):
            seeding = {"initializer": torch.manual_seed, "initargs": (77,)}
            with ThreadPoolExecutor(1, **(seeding if way == "initializer" else {})) as pool:
                future = pool.submit(lambda: box.append(work()))
                if way != "shutdown":
                    future.result(TIMEOUT)
        elif way in ("warm", "warm_wide", "queued"):
            pool = self.pool(ThreadPoolExecutor, 3 if way == "warm_wide" else 1, depth)
            if way == "queued":
                pool.submit(torch.manual_seed, 55)
            box.append(pool.submit(work).result(TIMEOUT))
        elif way == "pool":
            box.append(self.pool(ThreadPool, 2, depth).apply_async(work).get(TIMEOUT))
        elif way == "map":
            box += self.pool(ThreadPool, 2, depth).map_async(lambda _: work(), [0]).get(TIMEOUT)
        elif way == "imap":
            box += self.pool(ThreadPool, 2, depth).imap(lambda _: work(), [0])
        elif way == "to_thread":
            asyncio.run(asyncio.to_thread(lambda: box.append(work())))
        else:
            import anyio.to_thread

            anyio.run(anyio.to_thread.run_sync, lambda: box.append(work()))
        return box[0]

    def run(self, steps, depth=0):
        """Every number that the steps see, as one list of floats."""
        seen = []
        for kind, value, inner in steps:
            self.pause()
            seen += self.step(kind, value, lambda inner=inner: self.run(inner, depth + 1), depth)
        return seen

    def step(self, kind, value, inner, depth):
        import torch
        from torch.utils.checkpoint import checkpoint

        if kind == "draw":
            draws = torch.rand, torch.randn, lambda n: torch.randperm(n + 9).float()
            return draws[value % 3](1 + value % 4).tolist()
        if kind in ("seed", "direct_seed"):
            (torch if kind == "seed" else torch.default_generator).manual_seed(value)
            return []
        if kind in ("state", "direct_state"):
            read = torch.get_rng_state if kind == "state" else torch.default_generator.get_state
            return torch.rand(1, generator=torch.Generator().set_state(read())).tolist()
        if kind == "initial_seed":
            return [torch.initial_seed()]
        if kind == "split":
            return torch.utils.data.random_split(range(9), [6, 3])[1].indices
        if kind == "elsewhere":
            return self.elsewhere(value, inner, depth)
        if kind == "fork_rng":
            with torch.random.fork_rng(devices=[]):
                return inner()
        if kind in ("save_and_restore", "replay"):
            saved = torch.get_rng_state()
            seen = torch.rand(2).tolist() if kind == "replay" else inner()
            self.pause()
            torch.set_rng_state(saved)
            return seen

        def block(x):
            before = torch.nn.functional.dropout(x)
            return before * torch.tensor(sum(inner()) + 1.0) * torch.rand(8)

        with torch.enable_grad():
            x = torch.ones(8, requires_grad=True)
            y = checkpoint(block, x, use_reentrant=bool(value % 2))
            self.pause()
            y.sum().backward()
        return y.tolist() + x.grad.tolist()


def take_turns(number):
    import torch

    rng = random.Random(number)
    torch.default_generator.manual_seed(number)  # the package does not see this
    if rng.random() < 0.5:
        threading.Thread(target=threading.Event().wait, args=(TIMEOUT,), daemon=True).start()
    steps = generate(rng, direct=True) + generate(rng, direct=True)
    return Runner().run([*steps, ("direct_state", 0, None), ("draw", 0, None)])


class Baton:
    """Lets one party run at a time, and picks the next with a seeded generator."""

    def __init__(self, parties, rng):
        self.parties, self.rng, self.changed = list(parties), rng, threading.Condition()
        self.holder = self.parties[0]

    def pass_on(self, party, *, leaving=False):
        with self.changed:
            assert self.changed.wait_for(lambda: self.holder == party, TIMEOUT)
            if leaving:
                self.parties.remove(party)
            self.holder = self.rng.choice(self.parties or [None])
            self.changed.notify_all()
            assert leaving or self.changed.wait_for(lambda: self.holder == party, TIMEOUT)


def trial_steps(number, trial):
    rng = random.Random(number * 10 + trial)
    return [("seed", trial, None), *generate(rng, direct=False), *generate(rng, direct=False)]


def alone(number, trial):
    return Runner().run(trial_steps(number, trial))


def overlap(number):
    """Trial 0 runs on the main thread. Unseeded threads share its stream, so they come only in
    programs where it is left out."""
    import torch

    rng, results = random.Random(number), {}
    parties = [0, 1, 2] if number % 2 else [1, 2, "unseeded", "also unseeded"]
    baton = Baton(parties, rng)

    def play(party):
        runner = Runner(lambda: baton.pass_on(party))
        try:
            if type(party) is int:
                results[party] = runner.run(trial_steps(number, party))
                return
            noise = [("draw", 1, None), ("fork_rng", 0, [("draw", 2, None)]), ("draw", 3, None)]
            for reentrant in (0, 1):
                seen = torch.tensor(runner.run([("checkpoint", reentrant, noise)]))
                results[f"{party} {reentrant}"] = torch.allclose(seen[:8], seen[8:])
        finally:
            baton.pass_on(party, leaving=True)

    others = [party for party in parties if party != 0]
    with ThreadPoolExecutor(len(others)) as pool:
        threads = [threading.Thread(target=play, args=(party,)) for party in others]
        for thread in threads:
            pool.submit(thread.run) if number % 4 < 2 else thread.start()
        if 0 in parties:
            play(0)
        for thread in threads if number % 4 >= 2 else ():
            thread.join(TIMEOUT)
    return {str(party): result for party, result in results.items()}


def column(calls):
    import anyio._backends._asyncio  # noqa: F401
    import torch
    import torch._dynamo

    torch.set_num_threads(1)
    for function, *arguments in calls:
        if not (child := os.fork()):
            signal.alarm(TIMEOUT)
            try:
                torch.set_num_threads(1)
                torch.autograd._is_checkpoint_valid()  # makes the engine, which takes no lock
                result = globals()[function](*arguments)
            except Exception as error:
                result = repr(error)
            print(json.dumps([[function, *arguments], result]), flush=True)
            os._exit(0)
        os.waitpid(child, 0)


def results_of(calls, disable):
    done = subprocess.run(
        [sys.executable, "-W", "ignore", __file__, "column"],
        input=json.dumps(calls),
        env=os.environ | {"FXTL_DISABLE": disable},
        stdout=subprocess.PIPE,
        text=True,
    )
    return {tuple(call): result for call, result in map(json.loads, done.stdout.splitlines())}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kind", choices=["turns", "overlap", "column"])
    parser.add_argument("--programs", type=int, default=200)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--disable", default="", help="FXTL_DISABLE for the side under test")
    args = parser.parse_args()
    if args.kind == "column":
        return column(json.load(sys.stdin))
    numbers = range(args.first, args.first + args.programs)
    calls = wanted = [("take_turns", number) for number in numbers]
    if args.kind == "overlap":
        calls = [("overlap", number) for number in numbers]
        wanted = [("alone", number, trial) for number in numbers for trial in range(3)]
    with ThreadPoolExecutor(2) as pool:
        stock, patched = pool.map(results_of, (wanted, calls), ("1", args.disable))
    differing = []
    for call in calls:
        number, got = call[1], patched.get(call)
        if args.kind == "turns":
            want = stock[call]
            assert type(want) is list, want
        else:
            want = {str(n): stock["alone", number, n] for n in range(1 - number % 2, 3)}
            unseeded = () if number % 2 else ("unseeded", "also unseeded")
            want |= {f"{party} {reentrant}": True for party in unseeded for reentrant in (0, 1)}
        if got != want:
            differing.append(number)
    print(f"{len(calls)} programs, {len(differing)} that differ", *differing[:20])
    return int(bool(differing))


if __name__ == "__main__":
    sys.exit(main())
