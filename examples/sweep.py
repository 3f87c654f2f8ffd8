"""A Hugging Face Trainer sweep in threads: each trial loads a model and fine-tunes it.

    python sweep.py           # distilgpt2
    python sweep.py --tiny    # a random model of the same kind; downloads nothing

Each trial has its own seed, learning rate and gradient accumulation, and trains with dropout and
gradient checkpointing. The trials run one by one and then all at once. Exit status 0 means that
each gave the same losses and weights, bit for bit. Needs transformers and accelerate.
"""

import argparse
import hashlib
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from transformers import (
    AutoModelForCausalLM,
    GPT2Config,
    PrinterCallback,
    Trainer,
    TrainingArguments,
    logging,
)

TRIALS = [(seed, rate) for seed in (1, 2) for rate in (1e-4, 1e-3)]


def trial(name, steps, settings):
    seed, rate = settings
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_pretrained(name, use_cache=False)
    model.gradient_checkpointing_enable()
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(500, (32, 16))]
    with tempfile.TemporaryDirectory() as output:
        arguments = TrainingArguments(
            output,
            seed=seed,
            learning_rate=rate,
            max_steps=steps,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=1 + seed,
            logging_steps=1,
            save_strategy="no",
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
        )
        trainer = Trainer(model, arguments, train_dataset=rows)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    weights = hashlib.sha256()
    for parameter in model.parameters():
        weights.update(parameter.detach().numpy())
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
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
