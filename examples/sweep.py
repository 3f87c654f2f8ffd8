"""A small sweep in threads: each trial loads a Hugging Face model and fine-tunes it.

    FXTL_ENABLE=thread_seeds,model_loading python sweep.py           # distilgpt2
    FXTL_ENABLE=thread_seeds,model_loading python sweep.py --tiny    # downloads nothing

Each trial has its own seed, and trains with dropout and gradient checkpointing. The trials run one
by one and then all at once. Exit status 0 means that each gave the same losses and weights, bit for
bit. Needs transformers.
"""

import argparse
import hashlib
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from transformers import AutoModelForCausalLM, GPT2Config, logging

TRIALS = [(seed, rate) for seed in (1, 2) for rate in (1e-4, 1e-3)]


def trial(name, steps, settings):
    seed, rate = settings
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_pretrained(name, use_cache=False).train()
    model.gradient_checkpointing_enable()
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=rate), []
    for _ in range(steps):
        tokens = torch.randint(500, (2, 16))
        loss = model(tokens, labels=tokens).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    weights = hashlib.sha256()
    for parameter in model.parameters():
        weights.update(parameter.detach().numpy())
    return losses, weights.hexdigest()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tiny", action="store_true", help="a random model")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=4)
    args = parser.parse_args()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    torch.set_num_threads(1)  # the threads are the trials

    with tempfile.TemporaryDirectory() as folder:
        if args.tiny:
            config = GPT2Config(n_layer=2, n_head=2, n_embd=32, vocab_size=512)
            AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        run = partial(trial, folder if args.tiny else args.model, args.steps)
        alone = list(map(run, TRIALS))
        with ThreadPoolExecutor(len(TRIALS)) as pool:
            together = list(pool.map(run, TRIALS))
    for (seed, rate), first, second in zip(TRIALS, alone, together, strict=True):
        verdict = "as alone" if first == second else "DIFFERS from its run alone"
        print(f"seed {seed}, rate {rate}: loss {second[0][-1]:.4f}, {verdict}")
    return int(alone != together)


if __name__ == "__main__":
    sys.exit(main())
