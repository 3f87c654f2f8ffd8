"""Runs generated programs in real threads, beside a plain model of the four rules.

    python tests/whole/four_rules.py --programs 500
    python tests/gpus.py tests/whole/four_rules.py --device cuda:0

A seeded director lets one thread at a time take one step, so the threads take turns in some
stretches and overlap in others. Each draw is known by its seed and by its place in that seed's
sequence, and must be the one that the model expects. On a GPU both are read from the real
generator.
"""

import argparse
import functools
import inspect
import itertools
import random
import sys
import threading
from queue import SimpleQueue

import torch
from torch.utils.checkpoint import checkpoint

TIMEOUT, STEPS, MOST_THREADS = 120, 60, 4
clock = itertools.count()


def wait_unseen(thread):
    """Wait for its end past the package's wrapper, as a program that polls or has an event does."""
    inspect.unwrap(threading.Thread.join)(thread, TIMEOUT)


class Stream:
    def __init__(self, seed):
        self.seed, self.place = seed, 0
        self.seeded_at = self.drawn_at = next(clock)
        self.users = []  # who has drawn from it or rewound it, in order


class Model:
    """What the rules say of one thread."""

    def __init__(self, parent=None):
        self.parent, self.started = parent, next(clock)
        # Its stream, if it has one, and how it came by it: "seeded", "waited" or "left".
        self.stream, self.how = parent.for_helpers() if parent else None, "left"
        self.drew_at = parent.drew_at if parent else -1
        self.kept_for_helpers = -1, None  # when a seeded helper started, and what it has left
        self.private = None  # the stream of a seed that was made inside fork_rng
        self.saved = None  # its own stream, its current one, the place and the users, at a save
        self.since_save, self.repeats = [], []

    def for_helpers(self):
        started, stream = self.kept_for_helpers
        return stream if started > self.drew_at else None

    def shared(self):
        if self.stream and self.how != "left":
            return self.stream
        return max(filter(None, [self.parent.shared(), self.stream]), key=lambda s: s.seeded_at)

    def current(self):
        return self.private or self.shared()

    def seed(self, seed, *, in_fork):  # rules 2 and 3
        setattr(self, "private" if in_fork else "stream", Stream(seed))
        self.how, self.drew_at = self.how if in_fork else "seeded", next(clock)

    def draw(self):  # rule 4
        self.drew_at = next(clock)
        if self.repeats:
            return self.repeats.pop(0)
        stream = self.current()
        drawn = stream.seed, stream.place
        stream.place, stream.drawn_at = stream.place + 1, self.drew_at
        stream.users.append(self)
        if self.saved and not self.private and self.stream is self.saved[0]:
            self.since_save.append(drawn)
        return drawn

    def save(self):
        stream, self.since_save = self.current(), []
        self.saved = self.stream, self.how, stream, stream.place, len(stream.users)

    def restore(self, *, in_fork):  # rule 3
        self.stream, self.how, stream, place, users = self.saved
        self.saved, self.private, self.drew_at = None, None, next(clock)
        is_owner = self.how != "left" and not in_fork
        if self.current() is stream and (is_owner or {*stream.users[users:]} <= {self}):
            stream.users += [self] * (stream.place != place)
            stream.place = place
        else:
            self.repeats = self.since_save

    def outlive(self, helper, *, joins, on_a_gpu):  # rule 1
        left = helper.for_helpers() or helper.stream
        if left is None or self.drew_at > helper.started:
            return
        if helper.how == "left" and not helper.for_helpers() and left.seeded_at < helper.started:
            return  # it was merely started with that stream

        def takes_over(present, otherwise):
            """On a GPU, a stream that is drawn from outranks an earlier seed that nobody used."""
            for first, second in ((left, present), (present, left)) if on_a_gpu else ():
                if second.drawn_at == second.seeded_at < first.drawn_at != first.seeded_at:
                    return first is left
            return otherwise

        present = Model(self).shared()
        if takes_over(present, present.drawn_at < left.seeded_at):
            if self.how == "seeded":
                self.kept_for_helpers = helper.started, left
            else:
                self.stream, self.left_by = left, helper.started
        is_the_latest = self.how != "waited" or self.left_by <= helper.started
        if joins and takes_over(self.shared(), is_the_latest):
            self.stream, self.how, self.left_by = left, "waited", helper.started
            self.kept_for_helpers = -1, None


class Actor(threading.Thread):
    """Does what it is told, until it is told to leave the block that it is in."""

    def __init__(self, model):
        super().__init__(daemon=True)
        self.model, self.orders, self.answers = model, SimpleQueue(), SimpleQueue()
        self.block, self.forward, self.helpers, self.state, self.loss = None, [], [], None, None

    def run(self):
        self.answers.put(None)
        for order in iter(functools.partial(self.orders.get, timeout=TIMEOUT), None):
            self.answers.put(order())

    def tell(self, order):
        self.orders.put(order)
        return self.answers.get(timeout=TIMEOUT)

    def begin(self):
        self.start()
        self.answers.get(timeout=TIMEOUT)


class Director:
    def __init__(self, number, device):
        self.rng, self.device, self.log = random.Random(number), torch.device(device), []
        self.seeds = itertools.count(1000 * number + 1)
        self.module = torch.cuda if self.device.type == "cuda" else torch
        self.actors = []

    def draw(self):
        value = torch.rand(1, device=self.device)
        if self.module is torch:
            return value.item()
        generator = torch.cuda.default_generators[self.device.index]
        return generator.initial_seed(), generator.get_offset() // 4 - 1

    def expect(self, actor, drawn):
        wanted = drawn
        if self.module is torch:
            generator = torch.Generator().manual_seed(drawn[0])
            wanted = [torch.rand(1, generator=generator).item() for _ in range(drawn[1] + 1)][-1]
        assert actor.tell(self.draw) == wanted, f"expected {drawn} after {self.log}"

    def choices(self, actor):
        """The model keeps one save for each thread, so blocks do not nest here."""
        model = actor.model
        if actor.block == "recompute":
            return ["redraw"]
        if model.repeats:
            return ["draw"]
        if actor.block:
            return ["draw", "draw", "leave", *["seed"] * (actor.block != "forward")]
        steps = ["draw", "seed", "save", "fork", "recompute" if actor.loss else "forward"]
        steps += ["start"] * 2 * (len(self.actors) < MOST_THREADS)
        return steps + ["join", "outlive"] * bool(self.joinable(actor))

    def joinable(self, actor):
        return [h for h in actor.helpers if not (h.block or h.helpers or h.model.repeats)]

    def step(self, actor, step):
        model = actor.model
        if step == "draw":
            self.expect(actor, drawn := model.draw())
            actor.forward += [drawn] * (actor.block == "forward")
        elif step == "seed":
            model.seed(seed := next(self.seeds), in_fork=actor.block == "fork")
            actor.tell(lambda: torch.manual_seed(seed))
        elif step == "start":
            actor.helpers.append(helper := Actor(Model(model)))
            self.actors.append(helper)
            actor.tell(helper.begin)
        elif step in ("join", "outlive"):
            self.end(actor, self.rng.choice(self.joinable(actor)), joins=step == "join")
        elif step == "redraw" and actor.forward:
            model.drew_at = next(clock)
            self.expect(actor, actor.forward.pop(0))
        elif step in ("leave", "redraw"):
            self.leave(actor)
        else:
            self.enter(actor, step)

    def enter(self, actor, block):
        def forked():
            with torch.random.fork_rng(devices=[self.device] * (self.module is not torch)):
                actor.run()

        def saved():
            state = self.module.get_rng_state()
            actor.run()
            self.module.set_rng_state(state)

        def forward():
            x = torch.ones(1, device=self.device, requires_grad=True)
            actor.loss = [checkpoint(lambda t: (actor.run(), t.sin())[1], x, use_reentrant=mode)]

        actor.block, mode = block, self.rng.random() < 0.5
        if block in ("save", "fork"):
            actor.model.save()
        actor.forward = [] if block == "forward" else actor.forward
        orders = {"save": saved, "fork": forked, "forward": forward}
        actor.tell(orders.get(block, lambda: self.backward(actor)))

    def backward(self, actor):
        """A GPU's one autograd thread could not be held inside two recomputes at once."""
        with torch.autograd.set_multithreading_enabled(False):
            actor.loss.pop().backward()

    def leave(self, actor):
        if actor.block in ("save", "fork"):
            actor.model.restore(in_fork=actor.block == "fork")
        elif actor.block == "recompute":
            actor.model.drew_at = next(clock)
        actor.block = None
        actor.tell(None)

    def end(self, actor, helper, *, joins):
        helper.orders.put(None)
        actor.tell(lambda: helper.join(TIMEOUT) if joins else wait_unseen(helper))
        actor.model.outlive(helper.model, joins=joins, on_a_gpu=self.module is not torch)
        actor.helpers.remove(helper), self.actors.remove(helper)

    def run(self):
        self.actors.append(actor := Actor(Model()))
        actor.begin()
        self.step(actor, "seed")
        overlap = self.rng.choice([0.1, 0.5, 1])  # how often the turn passes
        for _ in range(STEPS):
            if self.rng.random() < overlap or actor not in self.actors:
                actor = self.rng.choice(self.actors)
            self.log.append((actor.name, step := self.rng.choice(self.choices(actor))))
            self.step(actor, step)
        for actor in self.actors:
            if actor.block:
                self.leave(actor)
            actor.orders.put(None)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--programs", type=int, default=200)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    for number in range(args.first, args.first + args.programs):
        Director(number, args.device).run()
    print(f"{args.programs} programs follow the rules")


if __name__ == "__main__":
    sys.exit(main())
