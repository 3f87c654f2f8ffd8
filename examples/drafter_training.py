"""Speculative-decoding drafters, trained in one process: a target thread and three drafter threads.

A frozen target LM produces hidden states. Each drafter learns to fill in blocks of masked tokens
from them, using compiled flex_attention under gradient checkpointing. New sequence lengths keep
arriving, so recompiles happen while the other threads are working.

    python drafter_training.py --tiny    # a random target; needs only torch (2.5 or later)
    python drafter_training.py           # distilgpt2; needs transformers
    python drafter_training.py --tiny --device cuda    # Inductor, with the drafters over the GPUs

The job runs in one thread, then in four, and then in four that resume from what they saved midway.
Exit status 0 means that the later runs gave the same losses and gradients bit for bit, ran no call
eagerly, and compiled no more graphs. On a GPU the drafters compute in bfloat16.
"""

import argparse
import contextlib
import io
import queue
import random
import sys
import threading
import time
import traceback
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import flex_attention as flex
from torch.utils.checkpoint import checkpoint

DRAFTERS, VOCAB, HEADS, BLOCK = 3, 512, 2, 4


class TinyTarget(nn.Module):
    width = 128

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, 64)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(64, HEADS, 128, 0.0, batch_first=True, norm_first=True)
            for _ in range(2)
        )

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1], tokens.device)
        x, states = self.embed(tokens), []
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
            states.append(x)
        return torch.cat(states, -1)


class PretrainedTarget(nn.Module):
    def __init__(self, name):
        from transformers import AutoModel

        super().__init__()
        self.lm = AutoModel.from_pretrained(name)
        self.width = 2 * self.lm.config.hidden_size

    def forward(self, tokens):
        states = self.lm(tokens, output_hidden_states=True, use_cache=False).hidden_states
        return torch.cat([states[2], states[-2]], -1)


class DraftLayer(nn.Module):
    def __init__(self, width, attention, dropout):
        super().__init__()
        self.attention, self.dropout = attention, dropout
        self.norm = nn.LayerNorm(width)
        self.q, self.k, self.v, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.SiLU(), nn.Linear(2 * width, width)
        )

    def forward(self, x, context, block_mask):
        h = self.norm(x)
        both = torch.cat([context, h], 1)
        q, k, v = (
            t.unflatten(-1, (HEADS, -1)).transpose(1, 2)
            for t in (self.q(h), self.k(both), self.v(both))
        )
        attended = self.attention(q, k, v, block_mask=block_mask)
        x = x + F.dropout(self.out(attended.transpose(1, 2).flatten(2)), self.dropout)
        return x + self.mlp(x)


class Drafter(nn.Module):
    def __init__(self, target_width, attention, args):
        super().__init__()
        width, self.reentrant = args.width, args.reentrant
        self.project = nn.Sequential(nn.Linear(target_width, width), nn.LayerNorm(width))
        self.embed = nn.Embedding(VOCAB + 1, width)  # the last row is the mask token
        self.position = nn.Embedding(BLOCK, width)
        self.layers = nn.ModuleList(DraftLayer(width, attention, args.dropout) for _ in range(2))
        self.head = nn.Linear(width, VOCAB)

    def forward(self, tokens, hidden):
        length = tokens.shape[1]
        offset = torch.arange(length, device=tokens.device) % BLOCK
        masked = offset > 0  # each block is one anchor token followed by mask tokens
        x = self.embed(tokens.masked_fill(masked, VOCAB)) + self.position(offset)
        context, block_mask = self.project(hidden), draft_mask(length, tokens.device)
        for layer in self.layers:
            x = checkpoint(layer, x, context, block_mask, use_reentrant=self.reentrant)
        logits, tokens, masked = self.head(x).float().cpu(), tokens.cpu(), masked.cpu()
        return F.cross_entropy(logits[:, masked].flatten(0, 1), tokens[:, masked].flatten())


def draft_mask(length, device):
    """A draft block sees the target's context before its anchor, and the whole of itself."""

    def visible(batch, head, q, kv):
        anchor = q // BLOCK * BLOCK
        return (kv < anchor) | ((kv >= length + anchor) & (kv < length + anchor + BLOCK))

    return flex.create_block_mask(visible, None, None, length, 2 * length, device=device)


@dataclass
class Run:
    steps: dict = field(default_factory=dict)  # (drafter, step) -> (loss, flat gradient)
    saved: dict = field(default_factory=dict)  # drafter -> its checkpoint file, from midway
    errors: list = field(default_factory=list)
    graphs: list = field(default_factory=list)
    calls: list = field(default_factory=list)  # of the compiled attention
    graph_runs: list = field(default_factory=list)
    finished: list = field(default_factory=list)  # when each step ended

    @property
    def eager_calls(self):
        return len(self.calls) - len(self.graph_runs)

    def wrong_steps(self, reference):
        return sum(
            not all(map(torch.equal, result, reference.steps[key]))
            for key, result in self.steps.items()
        )


def compiled_attention(run, device):
    """flex_attention under torch.compile, keeping count of what really ran."""

    def backend(graph, inputs):
        # Inductor has no flex_attention backward for the CPU.
        name = "inductor" if device.type == "cuda" else "aot_eager"
        compiled = torch._dynamo.lookup_backend(name)(graph, inputs)
        run.graphs.append(graph)

        def counted(*args):
            outputs = compiled(*args)
            run.graph_runs.append(None)
            return outputs

        return counted

    # Newer versions of torch refuse CPU inputs that require grad, though aot_eager handles them.
    if device.type != "cuda":
        flex._validate_device = lambda query, key, value: None
    compiled = torch.compile(flex.flex_attention, backend=backend, dynamic=False)

    def attention(*args, **kwargs):
        output = compiled(*args, **kwargs)
        run.calls.append(None)
        return output

    return attention


def batches(args):
    """Yield (drafter, step, tokens). Longer buckets come into use as training goes on."""
    rng, generator = random.Random(0), torch.Generator().manual_seed(0)
    for step in range(args.steps):
        for rank in range(DRAFTERS):
            length = rng.choice(args.lengths[: 1 + step * (len(args.lengths) + 1) // args.steps])
            tokens = torch.randint(VOCAB, (args.batch, length), generator=generator)
            yield rank, step, tokens


def devices(args):
    """One for each drafter. A bare `cuda` means as many GPUs as there are."""
    device = torch.device(args.device)
    if device.type == "cpu" or device.index is not None:
        return [device] * DRAFTERS
    count = getattr(torch, device.type).device_count()
    if not count:
        sys.exit(f"--device {args.device}: torch {torch.__version__} sees no such device")
    return [torch.device(device.type, rank % count) for rank in range(DRAFTERS)]


def on_cpu(state):
    if isinstance(state, dict):
        return {key: on_cpu(value) for key, value in state.items()}
    return state.cpu() if isinstance(state, torch.Tensor) else state


def save(drafter, optimizer, place):
    """What a process would save: each thread reads its own random numbers."""
    states = {"model": on_cpu(drafter.state_dict()), "optimizer": on_cpu(optimizer.state_dict())}
    states["cpu"] = torch.get_rng_state()
    if place.type == "cuda":
        states["gpu"] = torch.cuda.get_rng_state(place)
    torch.save(states, file := io.BytesIO())
    return file.getvalue()


def resume(drafter, optimizer, place, saved):
    states = torch.load(io.BytesIO(saved), weights_only=True)
    drafter.load_state_dict(states["model"])
    optimizer.load_state_dict(states["optimizer"])
    torch.set_rng_state(states["cpu"])
    if place.type == "cuda":
        torch.cuda.set_rng_state(states["gpu"], place)


def train(args, *, threaded, around_step=contextlib.nullcontext, saved=None):
    midway = args.steps // 2
    first = midway if saved else 0
    run, places = Run(), devices(args)
    torch.compiler.reset()
    torch.manual_seed(0)
    target = TinyTarget() if args.tiny else PretrainedTarget(args.model)
    home = places[0] if places[0].type == "cuda" else "cpu"
    target.eval().requires_grad_(False).to(home)
    attention = compiled_attention(run, places[0])
    drafters = [Drafter(target.width, attention, args).to(place) for place in places]
    optimizers = [torch.optim.AdamW(drafter.parameters(), lr=1e-3) for drafter in drafters]

    def prepare():
        for rank, step, tokens in (batch for batch in batches(args) if batch[1] >= first):
            with around_step(), torch.no_grad():
                hidden = target(tokens.to(home))
            yield rank, step, tokens.to(places[rank]), hidden.to(places[rank])

    def learn(rank, step, tokens, hidden):
        state = drafters[rank], optimizers[rank], places[rank]
        if step == first and saved:
            resume(*state, saved[rank])
        elif step == first:
            torch.manual_seed(rank)
        if step == midway:
            run.saved[rank] = save(*state)
        with around_step():
            optimizers[rank].zero_grad()
            with torch.autocast("cuda", torch.bfloat16, enabled=tokens.is_cuda):
                loss = drafters[rank](tokens, hidden)
            loss.backward()
            gradient = torch.cat([p.grad.cpu().flatten() for p in drafters[rank].parameters()])
            optimizers[rank].step()
        run.steps[rank, step] = loss.detach().cpu(), gradient
        run.finished.append(time.perf_counter())

    if threaded:
        in_threads(prepare(), learn, run.errors)
    else:
        for item in sorted(prepare(), key=lambda item: item[0]):  # one drafter after another
            learn(*item)
    return run


def in_threads(items, learn, errors):
    """A thread stops at its first exception; the others go on, so that theirs show up too."""
    queues = [queue.Queue(4) for _ in range(DRAFTERS)]

    def produce():
        try:
            for item in items:
                queues[item[0]].put(item)
        except Exception as error:
            errors.append(error)
        finally:
            for inbox in queues:
                inbox.put(None)

    def consume(inbox):
        pending = iter(inbox.get, None)
        try:
            for item in pending:
                learn(*item)
        except Exception as error:
            errors.append(error)
            for _ in pending:  # don't leave the target blocked on a full queue
                pass

    threads = [threading.Thread(target=produce)]
    threads += [threading.Thread(target=consume, args=(inbox,)) for inbox in queues]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def parse(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tiny", action="store_true", help="a random target; needs only torch")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dropout", type=float, default=0.0)
    parser.add_argument("--reentrant", action="store_true", help="reentrant checkpointing")
    parser.add_argument("--steps", type=int, default=12, help="steps per drafter")
    parser.add_argument("--lengths", type=int, nargs="+", default=[16, 24, 32, 40])
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--width", type=int, default=64, help="of the drafters")
    return parser.parse_args(argv)


def is_clean(title, run, alone):
    for error in run.errors:
        traceback.print_exception(error)
    wrong = run.wrong_steps(alone)
    print(
        f"{title} {len(run.steps)} steps, {len(run.graphs)} graphs, {len(run.errors)} errors,"
        f" {wrong} steps that differ, {run.eager_calls} eager calls"
    )
    return not (run.errors or wrong or run.eager_calls or len(run.graphs) > len(alone.graphs))


def main():
    args = parse()
    alone = train(args, threaded=False)
    print(f"one thread:   {len(alone.steps)} steps, {len(alone.graphs)} graphs", flush=True)
    run = train(args, threaded=True)
    clean = is_clean("four threads:", run, alone)
    if not run.errors:
        clean &= is_clean("resumed:     ", train(args, threaded=True, saved=run.saved), alone)
    print("clean" if clean else "NOT clean")
    return int(not clean)


if __name__ == "__main__":
    sys.exit(main())
