"""Random programs with one thread a GPU. Each thread must draw what a process of its own would.

    python tests/gpus.py tests/whole/gpu_programs.py [--programs 100] [--seed 0] [--free]

Every thread seeds, and then draws, checkpoints, saves and restores on its own GPU. A seeded
schedule switches threads between those steps and inside them. With --free they run at will instead,
which also races the start of CUDA. The reference is each thread's part, alone, on stock PyTorch.
A draw is known by its generator's seed and offset, so pretend GPUs serve.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--programs", type=int, default=100)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--free", action="store_true")
parser.add_argument("--run", choices=("alone", "together"), help=argparse.SUPPRESS)
args = parser.parse_args()

if args.run:
    import torch
    import torch._dynamo  # checkpoint imports it, which would take seconds in every fork
    from torch.utils.checkpoint import checkpoint

THREADS = 2
# What the main thread does before it starts the others.
OPENINGS = ["nothing", "start_cuda", "seed", "draw_everywhere", "seed_and_draw_everywhere"]
SEEDS = ["seed", "seed_own_gpu", "resume"]
STEPS = [
    *SEEDS,
    *("draw", "checkpoint", "reentrant_checkpoint", "nested_checkpoint", "fork_own_gpu"),
    *("fork_every_gpu", "save_and_restore", "save_and_restore_all", "helper_draws"),
]


def open_with(opening):
    if opening == "start_cuda":
        torch.cuda.init()
    if opening.startswith("seed"):
        torch.manual_seed(1)
    if opening.endswith("draw_everywhere"):
        for index in range(torch.cuda.device_count()):
            torch.rand(8, device=index)


class Trainer:
    def __init__(self, index, pause):
        self.gpu, self.pause, self.draws = torch.device("cuda", index), pause, []
        self.number = 100 * (index + 1)

    def run(self, steps):
        for step in steps:
            self.number += 1
            getattr(self, step)()
            self.pause()
        self.draw()
        return self.draws

    def draw(self, x=None):
        y = torch.nn.functional.dropout(torch.ones(64, device=self.gpu) if x is None else x)
        generator = torch.cuda.default_generators[self.gpu.index]
        self.draws.append([generator.initial_seed(), generator.get_offset()])
        self.pause()
        return y

    def seed(self):
        torch.manual_seed(self.number)

    def seed_own_gpu(self):
        with torch.cuda.device(self.gpu):
            torch.cuda.manual_seed(self.number)

    def resume(self):
        torch.cuda.init()  # before that, stock would let any earlier seed override the state
        state = torch.tensor([self.number, 40]).view(torch.uint8)
        torch.cuda.set_rng_state(state, self.gpu)

    def block(self, x):
        self.pause()
        return self.draw(self.draw(x)).square()

    def checkpoint(self, block=None, reentrant=False):
        x = torch.ones(64, device=self.gpu, requires_grad=True)
        loss = checkpoint(block or self.block, x, use_reentrant=reentrant).sum()
        self.pause()
        loss.backward()

    def reentrant_checkpoint(self):
        self.checkpoint(reentrant=True)

    def nested_checkpoint(self):
        self.checkpoint(lambda x: checkpoint(self.block, self.draw(x), use_reentrant=False).sin())

    def fork_own_gpu(self, devices=None):
        with torch.random.fork_rng(devices=devices or [self.gpu]):
            self.pause()
            torch.manual_seed(self.number)
            self.draw()

    def fork_every_gpu(self):
        self.fork_own_gpu(range(torch.cuda.device_count()))

    def save_and_restore(self):
        state = torch.cuda.get_rng_state(self.gpu)
        self.draw()
        torch.cuda.set_rng_state(state, self.gpu)

    def save_and_restore_all(self):
        states = torch.cuda.get_rng_state_all()
        self.draw()
        torch.cuda.set_rng_state_all(states)

    def helper_draws(self):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(self.draw).result()


class Schedule:
    """Lets one thread run at a time, and picks the next whenever that one pauses."""

    def __init__(self, seed):
        self.choose, self.left = random.Random(seed).choice, list(range(THREADS))
        self.turns = [threading.Semaphore(0) for _ in self.left]

    def pass_on(self):
        if self.left:
            self.turns[self.choose(self.left)].release()

    def run(self, index, steps):
        def pause():
            self.pass_on()
            self.turns[index].acquire()

        self.turns[index].acquire()
        try:
            return Trainer(index, pause).run(steps)
        finally:
            self.left.remove(index)
            self.pass_on()


def programs():
    source = random.Random(args.seed)
    for number in range(args.programs):
        length = 1 + 4 * number // args.programs
        parts = [[source.choice(SEEDS), *source.choices(STEPS, k=length)] for _ in range(THREADS)]
        yield number, source.choice(OPENINGS), parts


def alone(index, steps):
    return Trainer(index, lambda: None).run(steps)


def together(number, parts):
    sys.setswitchinterval(1e-5 if args.free else 0.005)
    schedule = Schedule(number)
    schedule.pass_on()
    with ThreadPoolExecutor(THREADS) as pool:
        both = threading.Barrier(THREADS)

        def work(index, steps):
            both.wait()
            return (alone if args.free else schedule.run)(index, steps)

        return list(pool.map(work, range(THREADS), parts))


def in_a_fork(opening, work, *arguments):
    """The parent has started neither a thread nor CUDA."""
    reader, writer = os.pipe()
    if not os.fork():
        signal.alarm(120)
        try:
            open_with(opening)
            outcome = work(*arguments)
        except Exception as error:
            outcome = repr(error)[:200]
        os.write(writer, json.dumps(outcome).encode())
        os._exit(0)
    os.close(writer)
    with open(reader) as pipe:
        text = pipe.read()
    os.wait()
    return json.loads(text) if text else "it hung or crashed"


def outcomes(how, **variables):
    command = [sys.executable, __file__, *sys.argv[1:], "--run", how]
    done = subprocess.run(command, env=os.environ | variables, text=True, stdout=subprocess.PIPE)
    if done.returncode:
        print(done.stdout, end="")
        sys.exit(done.returncode)
    return map(json.loads, done.stdout.splitlines())


if args.run:
    for number, opening, parts in programs():
        if args.run == "alone":
            outcome = [in_a_fork(opening, alone, *part) for part in enumerate(parts)]
        else:
            outcome = in_a_fork(opening, together, number, parts)
        print(json.dumps(outcome), flush=True)
    sys.exit()

different = 0
runs = zip(programs(), outcomes("alone", FXTL_DISABLE="1"), outcomes("together"), strict=True)
for (_, opening, parts), expected, got in runs:
    if any(isinstance(part, str) for part in expected):
        sys.exit(f"the reference failed: {opening}, {parts}: {expected}")
    different += got != expected
    if got != expected and different <= 6:
        print(f"after {opening}: {parts}\n  expected {expected}\n  got      {got}")
print(f"{different} of {args.programs} programs differ")
sys.exit(bool(different))
